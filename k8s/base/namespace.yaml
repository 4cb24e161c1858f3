apiVersion: v1
kind: Namespace
metadata:
  name: triptych
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted # which also checks Deployments, when they are applied
