apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [scaling.yaml]
patches:
  - target: {kind: ScaledObject}
    patch: |
      - {op: add, path: /spec/minReplicaCount, value: 1} # a role with no node reports no queue
      - {op: add, path: /spec/maxReplicaCount, value: 8}
      - op: add
        path: /spec/advanced
        value:
          horizontalPodAutoscalerConfig:
            behavior: # a node takes minutes to load, and its cache is worth keeping
              scaleUp: {stabilizationWindowSeconds: 30, policies: [{type: Pods, value: 2, periodSeconds: 180}]}
              scaleDown: {stabilizationWindowSeconds: 600, policies: [{type: Pods, value: 1, periodSeconds: 120}]}
