# The machines' container runtime must allow unlimited locked memory: see docs/operate/kubernetes.md.
apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      containers:
        - name: triptych
          env:
            - {name: UCX_TLS, value: ^tcp} # so that a missing device is an error, not a slow cluster
          resources:
            limits: {rdma/rdma_shared_device_a: 1} # as your RDMA device plugin names it
