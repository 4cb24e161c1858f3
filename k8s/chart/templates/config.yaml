apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-settings
  labels: {{- include "triptych.labels" . | nindent 4 }}
data: {{- include "triptych.settings" . | trim | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "triptych.labels" . | nindent 4 }}
data: {{- include "triptych.variables" .Values.router.settings | trim | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-registry
  labels: {{- include "triptych.labels" . | nindent 4 }}
data:
  models.toml: {{ toJson .Values.registry }}
{{- if .Values.sharedCache.enabled }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}-cache
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.sharedCache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.sharedCache.size }}}
{{- end }}
