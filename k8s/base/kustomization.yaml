apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: triptych
labels:
  - pairs: {app.kubernetes.io/name: triptych}
    includeSelectors: true
resources: [namespace.yaml, router.yaml, encode.yaml, prefill.yaml, decode.yaml, network.yaml]
patches:
  - path: every-pod.yaml
    target: {kind: Deployment}
  - path: every-node.yaml
    target: {kind: Deployment, labelSelector: "app.kubernetes.io/component in (encode,prefill,decode)"}
configMapGenerator:
  - name: triptych-settings # Any flag, as its variable. A change restarts the pods one by one.
    literals:
      - TRIPTYCH_MODEL=HuggingFaceTB/SmolVLM2-256M-Video-Instruct
      - TRIPTYCH_REGISTRY=/etc/triptych/models.toml
      - TRIPTYCH_METRICS_PORT=9090
      - TRIPTYCH_LOG_FORMAT=json
  - name: triptych-router # Likewise, but a change restarts only the routers. These fit their memory limit.
    literals: [TRIPTYCH_MAX_BODY_SIZE=256MiB, TRIPTYCH_BODY_BUFFER_SIZE=512MiB, TRIPTYCH_MEDIA_BUFFER_SIZE=2GiB]
  - name: triptych-registry # Routers read it at every load, so a change restarts nothing.
    files: [models.toml]
    options: {disableNameSuffixHash: true}
