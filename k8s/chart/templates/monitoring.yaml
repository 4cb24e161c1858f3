{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    matchLabels: {{- include "triptych.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: metrics, interval: 10s}
    - {port: encode-metrics, interval: 10s} # of a pod with two nodes
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
spec: {{- (.Files.Get "monitoring/alerts.yaml" | fromYaml).spec | toYaml | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {grafana_dashboard: "1"}
data:
  triptych.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
