{{- $router := list . "router" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "triptych.roleLabels" $router | nindent 4 }}
spec:
  replicas: {{ .Values.router.replicas }}
  {{- include "triptych.rollout" . | nindent 2 }}
  selector:
    matchLabels: {{- include "triptych.roleLabels" $router | nindent 6 }}
  template:
    metadata:
      labels: {{- include "triptych.roleLabels" $router | nindent 8 }}
      annotations:
        checksum/settings: {{ print (include "triptych.settings" .) (toJson .Values.router.settings) | sha256sum }}
    spec:
      {{- include "triptych.pod" (list . "1Gi") | nindent 6 }}
      terminationGracePeriodSeconds: 620 # more than the sleep and --drain-timeout-s
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "triptych.roleLabels" $router | nindent 14 }}
      containers:
        - name: triptych
          {{- include "triptych.container" . | nindent 10 }}
            - name: TRIPTYCH_API_KEY
              {{- include "triptych.secretKey" (list . "api-key" false) | nindent 14 }}
            - name: TRIPTYCH_ADMIN_KEY
              {{- include "triptych.secretKey" (list . "admin-key" true) | nindent 14 }}
          envFrom:
            - configMapRef: {name: {{ .Release.Name }}-settings}
            - configMapRef: {name: {{ .Release.Name }}-router}
          args:
            - router
            - --host=0.0.0.0
            - --port=8000
            {{- range $role, $ports := include "triptych.roles" . | fromYaml }}
            {{- range $ports }}
            - --node={{ $.Release.Name }}-{{ $role }}:{{ . }}
            {{- end }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9090}
          startupProbe: # ten minutes to download the tokenizer
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 120
          lifecycle:
            preStop: # a draining router refuses new requests, so let the Service drop it first
              sleep: {seconds: 10}
          resources: {{ toJson .Values.router.resources }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "triptych.labels" . | nindent 4 }}
spec:
  {{- if ne .Values.router.serviceType "ClusterIP" }}
  type: {{ .Values.router.serviceType }}
  {{- end }}
  selector: {{- include "triptych.roleLabels" $router | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
{{ include "triptych.disruptionBudget" $router }}
