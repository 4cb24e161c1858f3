# Together these close every port but the API to all except Triptych's own pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: triptych-api}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: triptych, app.kubernetes.io/component: router}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: triptych-nodes}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: triptych}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: NotIn, values: [router]}
  policyTypes: [Ingress]
  ingress:
    - from: # on any port: NIXL, vLLM and models loaded at run time choose their own
        - podSelector:
            matchLabels: {app.kubernetes.io/name: triptych}
