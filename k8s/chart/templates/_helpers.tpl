{{- define "triptych.labels" -}}
app.kubernetes.io/name: triptych
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* This and the following take a list: the chart's context, and a role. */}}
{{- define "triptych.roleLabels" -}}
{{ include "triptych.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "triptych.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ (first .).Release.Name }}-{{ last . }}
  labels: {{- include "triptych.labels" (first .) | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "triptych.roleLabels" . | nindent 6 }}
{{- end }}

{{/* Each role of the layout, with its ports. */}}
{{- define "triptych.roles" -}}
{{- if eq .Values.layout "pool" }}
device: {node: 9104, encode: 9101}
{{- else }}
encode: {node: 9101}
prefill: {node: 9102}
decode: {node: 9103}
{{- end }}
{{- end }}

{{/* Settings as their variables. Helm reads every number as a float, which JSON prints in full. */}}
{{- define "triptych.variables" -}}
{{- range $name, $value := . }}
{{- if has $name (list "api-key" "admin-key" "cluster-secret") }}
{{- fail (printf "%s belongs in the Secret, not among the settings" $name) }}
{{- end }}
{{- if has $name (list "host" "port" "encode-port" "metrics-port" "node" "registry" "threads") }}
{{- fail (printf "the chart sets %s itself" $name) }}
{{- end }}
TRIPTYCH_{{ $name | replace "-" "_" | upper }}: {{ kindIs "slice" $value | ternary (join "," $value) (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
{{- end }}
{{- end }}

{{- define "triptych.settings" -}}
{{- $settings := merge (dict) .Values.settings (dict "model" .Values.model) }}
{{- if .Values.rdma.enabled }}{{ $_ := set $settings "transport" "nixl" }}{{ end }}
{{- include "triptych.variables" $settings }}
TRIPTYCH_REGISTRY: /etc/triptych/models.toml
TRIPTYCH_METRICS_PORT: "9090"
{{- end }}

{{- define "triptych.secretKey" -}}
valueFrom:
  secretKeyRef: {name: {{ (first .).Values.existingSecret | default (first .).Release.Name | quote }}, key: {{ index . 1 }}{{ if last . }}, optional: true{{ end }}}
{{- end }}

{{- define "triptych.rollout" -}}
strategy:
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
progressDeadlineSeconds: 3900
{{- end }}

{{/* What every pod has. It takes the chart's context, and the size of /dev/shm. */}}
{{- define "triptych.pod" -}}
{{- $root := first . -}}
enableServiceLinks: false # or a Service named triptych would set TRIPTYCH_PORT
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
volumes:
  {{- if $root.Values.sharedCache.enabled }}
  - {name: cache, persistentVolumeClaim: {claimName: {{ $root.Release.Name }}-cache}}
  {{- else }}
  - {name: cache, emptyDir: {}}
  {{- end }}
  - {name: tmp, emptyDir: {sizeLimit: 16Gi}} # a router keeps media files here until they are decoded
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ last . | quote }}}}
  - {name: registry, configMap: {name: {{ $root.Release.Name }}-registry}}
  {{- range $root.Values.extraVolumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* What every container has. It ends with `env`, so that more can follow. */}}
{{- define "triptych.container" -}}
image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
readinessProbe:
  httpGet: {path: /ready, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 4
livenessProbe:
  httpGet: {path: /health, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
volumeMounts:
  - {name: cache, mountPath: /cache}
  - {name: tmp, mountPath: /tmp}
  - {name: shm, mountPath: /dev/shm}
  - {name: registry, mountPath: /etc/triptych, readOnly: true}
  {{- range .Values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
env:
  {{- range .Values.extraEnv }}
  - {{ toJson . }}
  {{- end }}
  - name: TRIPTYCH_CLUSTER_SECRET
    {{- include "triptych.secretKey" (list . "cluster-secret" false) | nindent 4 }}
  - name: HF_TOKEN
    {{- include "triptych.secretKey" (list . "hf-token" true) | nindent 4 }}
  - {name: HOME, value: /tmp}
  - {name: XDG_CACHE_HOME, value: /cache} # models, and compiled kernels
{{- end }}
