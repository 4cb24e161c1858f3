# The defaults serve a small model on CPUs. For GPUs, add: -f k8s/chart/values-gpu.yaml

image:
  repository: triptych # You build it from the Dockerfile, and push it to a registry of yours.
  tag: cpu
  pullSecrets: []

model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct

# pool: identical pods, among which the fleet divides the stages. split: a Deployment each for encode, prefill and decode.
layout: pool

# You make this Secret, with the keys cluster-secret and api-key, and if you like admin-key and hf-token.
# Default: the release's name.
existingSecret: ""

# Any flag, such as served-model-name or max-model-len. A change restarts the pods one by one.
settings:
  device: cpu
  transport: tcp
  log-format: json

# The [models] tables of what `triptych models load` may add. Routers read it at every load, so a change restarts nothing.
registry: ""

# For every pod, as in a Pod's spec: such as a volume with your model, a keys file or a certificate, or HTTPS_PROXY.
extraVolumes: []
extraVolumeMounts: []
extraEnv: []

router:
  replicas: 2
  settings: # A change restarts only the routers. These fit their memory limit.
    max-body-size: 256MiB
    body-buffer-size: 512MiB
    media-buffer-size: 2GiB
  resources:
    requests: {cpu: "1", memory: 2Gi, ephemeral-storage: 4Gi}
    limits: {memory: 8Gi}
  serviceType: ClusterIP

nodes:
  # Such as {device: 4}, or {encode: 2, prefill: 1, decode: 3}. A role that is not named keeps what it has been scaled to.
  replicas: {}
  resources:
    requests: {cpu: "2", memory: 6Gi, ephemeral-storage: 2Gi} # the last is for the model's files
    limits: {memory: 6Gi}
  sharedMemory: 1Gi
  nodeSelector: {}
  tolerations: []
  affinity: {} # Of the pods that hold the language model.

networkPolicy:
  enabled: true

sharedCache: # One ReadWriteMany volume for models and kernels, so that pods share downloads.
  enabled: false
  size: 200Gi
  storageClass: ""

monitoring: # A PodMonitor, alerts and a dashboard. It needs the Prometheus Operator.
  enabled: false
  namespace: monitoring # Prometheus's, from which the metrics may be read.

autoscaling: # It needs KEDA and monitoring.
  enabled: false
  prometheus: http://prometheus-operated.monitoring:9090
  minReplicas: 1
  maxReplicas: 8

rdma: # The machines' container runtime must allow unlimited locked memory.
  enabled: false
  resource: rdma/rdma_shared_device_a # As your RDMA device plugin names it.
