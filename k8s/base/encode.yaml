apiVersion: apps/v1
kind: Deployment
metadata:
  name: triptych-encode
  labels: {app.kubernetes.io/component: encode}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: encode}
  template:
    metadata:
      labels: {app.kubernetes.io/component: encode}
    spec:
      containers:
        - name: triptych
          args: [encode, --port=9101]
          ports:
            - {name: node, containerPort: 9101}
---
apiVersion: v1
kind: Service
metadata: {name: triptych-encode}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # routers see for themselves what a node can do, and tell it what to load
  selector: {app.kubernetes.io/component: encode}
  ports:
    - {name: node, port: 9101}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: triptych-encode}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: encode}
