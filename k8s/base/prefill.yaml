apiVersion: apps/v1
kind: Deployment
metadata:
  name: triptych-prefill
  labels: {app.kubernetes.io/component: prefill}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/component: prefill}
    spec:
      containers:
        - name: triptych
          args: [prefill, --port=9102]
          ports:
            - {name: node, containerPort: 9102}
---
apiVersion: v1
kind: Service
metadata: {name: triptych-prefill}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # routers see for themselves what a node can do, and tell it what to load
  selector: {app.kubernetes.io/component: prefill}
  ports:
    - {name: node, port: 9102}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: triptych-prefill}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
