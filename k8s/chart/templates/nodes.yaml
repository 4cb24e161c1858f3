{{- $roles := include "triptych.roles" . | fromYaml }}
{{- range $role, $_ := .Values.nodes.replicas }}
{{- if not (hasKey $roles $role) }}{{ fail (printf "nodes.replicas: the layout %s has no %s" $.Values.layout $role) }}{{ end }}
{{- if $.Values.autoscaling.enabled }}{{ fail "nodes.replicas: with autoscaling, set autoscaling.minReplicas instead" }}{{ end }}
{{- end }}
{{- $resources := deepCopy .Values.nodes.resources }}
{{- if .Values.rdma.enabled }}{{ $_ := merge $resources (dict "limits" (dict .Values.rdma.resource 1)) }}{{ end }}
{{- range $role, $ports := $roles }}
{{- $own := list $ $role }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  labels: {{- include "triptych.roleLabels" $own | nindent 4 }}
spec:
  {{- with get $.Values.nodes.replicas $role }}
  replicas: {{ . }}
  {{- end }}
  {{- include "triptych.rollout" $ | nindent 2 }}
  minReadySeconds: 35 # DNS may hide a new pod from the routers for 30 s, and the old one must outlast that
  selector:
    matchLabels: {{- include "triptych.roleLabels" $own | nindent 6 }}
  template:
    metadata:
      labels: {{- include "triptych.roleLabels" $own | nindent 8 }}
      annotations:
        checksum/settings: {{ include "triptych.settings" $ | sha256sum }}
    spec:
      {{- include "triptych.pod" (list $ $.Values.nodes.sharedMemory) | nindent 6 }}
      terminationGracePeriodSeconds: 30 # more than --handover-after-s
      {{- with $.Values.nodes.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with $.Values.nodes.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- if and $.Values.nodes.affinity (ne $role "encode") }}
      affinity: {{ toJson $.Values.nodes.affinity }}
      {{- end }}
      containers:
        - name: triptych
          {{- include "triptych.container" $ | nindent 10 }}
            - name: TRIPTYCH_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: TRIPTYCH_THREADS # a pod with no CPU limit sees all the machine's cores
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            {{- if $.Values.rdma.enabled }}
            - {name: UCX_TLS, value: ^tcp} # so that a missing device is an error, not a slow cluster
            {{- end }}
          envFrom:
            - configMapRef: {name: {{ $.Release.Name }}-settings}
          args: [{{ $role }}, --port={{ $ports.node }}{{ with $ports.encode }}, --encode-port={{ . }}{{ end }}]
          ports:
            {{- range $name, $port := $ports }}
            - {name: {{ $name }}, containerPort: {{ $port }}}
            {{- end }}
            - {name: metrics, containerPort: 9090}
            {{- if $ports.encode }}
            - {name: encode-metrics, containerPort: 9091}
            {{- end }}
          startupProbe: # an hour to download and load, before liveness counts
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 720
          resources: {{ toJson $resources }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  labels: {{- include "triptych.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # routers see for themselves what a node can do, and tell it what to load
  selector: {{- include "triptych.roleLabels" $own | nindent 4 }}
  ports:
    {{- range $name, $port := $ports }}
    - {name: {{ $name }}, port: {{ $port }}}
    {{- end }}
---
{{ include "triptych.disruptionBudget" $own }}
{{- end }}
