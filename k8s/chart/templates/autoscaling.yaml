{{/* By role, each query and what one replica should have of it. docs/operate/kubernetes.md explains them. */}}
{{- define "triptych.triggers" -}}
device:
  - ['sum(max by (model, revision) (avg_over_time(triptych_devices_needed{OURS}[1m])))', "1"]
encode:
  - ['sum(avg_over_time(triptych_queued_embedding_rows{OURS}[1m]))', "4096"]
  - ['sum(rate(triptych_step_seconds_sum{OURS, role="encode"}[2m]))', "0.7"]
prefill:
  - ['sum(avg_over_time(triptych_queued_prefill_tokens{OURS}[1m]))', "8192"]
  - ['sum(rate(triptych_step_seconds_sum{OURS, role="prefill"}[2m]))', "0.7"]
decode:
  - ['sum(avg_over_time(triptych_kv_usage_ratio{OURS, role="decode"}[1m]))', "0.7"]
{{- end }}

{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if not $.Values.monitoring.enabled }}{{ fail "autoscaling needs monitoring.enabled=true" }}{{ end }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}{{ fail "autoscaling.minReplicas exceeds maxReplicas" }}{{ end }}
{{- $ours := printf "job=\"%s/%s\"" $.Release.Namespace $.Release.Name }}
{{- range $role, $_ := include "triptych.roles" $ | fromYaml }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
spec:
  scaleTargetRef: {name: {{ $.Release.Name }}-{{ $role }}}
  minReplicaCount: {{ $.Values.autoscaling.minReplicas }}
  maxReplicaCount: {{ $.Values.autoscaling.maxReplicas }}
  triggers:
    {{- range get (include "triptych.triggers" $ | fromYaml) $role }}
    - type: prometheus
      metadata:
        serverAddress: {{ quote $.Values.autoscaling.prometheus }}
        query: {{ first . | replace "OURS" $ours | quote }}
        threshold: {{ last . | quote }}
        ignoreNullValues: "false"
    {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: # a node takes minutes to load, and its cache is worth keeping
        scaleUp:
          stabilizationWindowSeconds: 30
          {{- if ne $role "device" }}
          policies: [{type: Pods, value: 2, periodSeconds: 180}] # a queue grows while new pods load
          {{- end }}
        scaleDown: {stabilizationWindowSeconds: 600, policies: [{type: Pods, value: 1, periodSeconds: 120}]}
{{- end }}
{{- end }}
{{- end }}
