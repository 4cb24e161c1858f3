apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: triptych
resources: [../gpu]
configMapGenerator:
  - name: triptych-settings
    behavior: merge
    literals:
      - TRIPTYCH_TRANSPORT=nixl
patches:
  - path: every-node.yaml
    target: {kind: Deployment, labelSelector: "app.kubernetes.io/component in (encode,prefill,decode)"}
