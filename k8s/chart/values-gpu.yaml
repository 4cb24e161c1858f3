# Qwen3-VL-8B on vLLM, with a GPU of 32 GB or more for each pod that holds the language model.
image: {tag: cuda}
model: Qwen/Qwen3-VL-8B-Instruct
settings: {device: cuda, engine: vllm}
nodes:
  resources:
    requests: {cpu: "4", memory: 32Gi, ephemeral-storage: 30Gi}
    limits: {memory: 32Gi, nvidia.com/gpu: 1}
  sharedMemory: 8Gi # for vLLM's ranks and NCCL
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: # Only a preference, because the label exists only with NVIDIA's GPU feature discovery. Its unit is MiB.
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          preference:
            matchExpressions:
              - {key: nvidia.com/gpu.memory, operator: Gt, values: ["29000"]}
