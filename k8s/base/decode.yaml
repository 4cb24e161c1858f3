apiVersion: apps/v1
kind: Deployment
metadata:
  name: triptych-decode
  labels: {app.kubernetes.io/component: decode}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
  template:
    metadata:
      labels: {app.kubernetes.io/component: decode}
    spec:
      containers:
        - name: triptych
          args: [decode, --port=9103]
          ports:
            - {name: node, containerPort: 9103}
---
apiVersion: v1
kind: Service
metadata: {name: triptych-decode}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # routers see for themselves what a node can do, and tell it what to load
  selector: {app.kubernetes.io/component: decode}
  ports:
    - {name: node, port: 9103}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: triptych-decode}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
