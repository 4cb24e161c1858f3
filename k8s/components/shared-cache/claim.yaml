apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: triptych-cache}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
