# Every router reports the need of all routers' traffic. The models of a pod share its device, so their needs add up.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: triptych-device}
spec:
  scaleTargetRef: {name: triptych-device}
  minReplicaCount: 1 # the costs are measured on a running pod
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(max by (model, revision) (avg_over_time(triptych_devices_needed{namespace="triptych"}[1m])))
        threshold: "1"
        ignoreNullValues: "false"
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: # the metric does not grow while new pods load, so they may all start at once
        scaleUp: {stabilizationWindowSeconds: 30}
        scaleDown: {stabilizationWindowSeconds: 600, policies: [{type: Pods, value: 1, periodSeconds: 120}]}
