apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: triptych}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: triptych}
  podMetricsEndpoints:
    - {port: metrics, interval: 10s}
    - {port: encode-metrics, interval: 10s} # of a pod with two nodes
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: triptych-metrics}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: triptych}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: metrics}, {port: encode-metrics}]
