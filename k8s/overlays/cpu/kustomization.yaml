apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: triptych
resources: [../../base]
images:
  - {name: triptych, newTag: cpu}
configMapGenerator:
  - name: triptych-settings
    behavior: merge
    literals:
      - TRIPTYCH_DEVICE=cpu
      - TRIPTYCH_TRANSPORT=tcp
