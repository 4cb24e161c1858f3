apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: triptych
          resources:
            requests: {cpu: "4", memory: 32Gi, ephemeral-storage: 30Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}} # for vLLM's ranks and NCCL
