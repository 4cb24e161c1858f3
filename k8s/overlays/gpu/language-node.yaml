# The model needs a GPU of 32 GB or more here: see docs/operate/kubernetes.md.
# It is only a preference, because the label exists only with NVIDIA's GPU feature discovery. Its unit is MiB.
apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions:
                  - {key: nvidia.com/gpu.memory, operator: Gt, values: ["29000"]}
