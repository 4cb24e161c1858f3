apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: triptych
resources: [../../base]
images:
  - {name: triptych, newTag: cuda}
configMapGenerator:
  - name: triptych-settings
    behavior: merge
    literals:
      - TRIPTYCH_MODEL=Qwen/Qwen3-VL-8B-Instruct
      - TRIPTYCH_DEVICE=cuda
      - TRIPTYCH_ENGINE=vllm
      - TRIPTYCH_TRANSPORT=tcp # of embeddings. vLLM moves KV with NIXL, which uses TCP here.
patches:
  - path: language-node.yaml
    target: {kind: Deployment, labelSelector: "app.kubernetes.io/component in (prefill,decode)"}
  - path: every-node.yaml
    target: {kind: Deployment, labelSelector: "app.kubernetes.io/component in (encode,prefill,decode)"}
