{{- if .Values.networkPolicy.enabled }}
# Together these close every port but the API to all except this release's own pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-api
  labels: {{- include "triptych.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "triptych.roleLabels" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-nodes
  labels: {{- include "triptych.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "triptych.labels" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: NotIn, values: [router]}
  policyTypes: [Ingress]
  ingress:
    - from: # on any port: NIXL, vLLM and models loaded at run time choose their own
        - podSelector:
            matchLabels: {{- include "triptych.labels" . | nindent 14 }}
{{- if .Values.monitoring.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-metrics
spec:
  podSelector:
    matchLabels: {{- include "triptych.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.monitoring.namespace }}}
      ports: [{port: metrics}, {port: encode-metrics}]
{{- end }}
{{- end }}
