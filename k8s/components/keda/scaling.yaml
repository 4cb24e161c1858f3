# A threshold is what one replica should have. An empty queue does not show that a replica is spare, so encode and
# prefill also keep enough to be busy at most 70% of the time.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: triptych-encode}
spec:
  scaleTargetRef: {name: triptych-encode}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(avg_over_time(triptych_queued_embedding_rows{namespace="triptych"}[1m]))
        threshold: "4096"
        ignoreNullValues: "false"
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(rate(triptych_step_seconds_sum{namespace="triptych", role="encode"}[2m]))
        threshold: "0.7"
        ignoreNullValues: "false"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: triptych-prefill}
spec:
  scaleTargetRef: {name: triptych-prefill}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(avg_over_time(triptych_queued_prefill_tokens{namespace="triptych"}[1m]))
        threshold: "8192"
        ignoreNullValues: "false"
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(rate(triptych_step_seconds_sum{namespace="triptych", role="prefill"}[2m]))
        threshold: "0.7"
        ignoreNullValues: "false"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: triptych-decode}
spec:
  scaleTargetRef: {name: triptych-decode}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(avg_over_time(triptych_kv_usage_ratio{namespace="triptych", role="decode"}[1m]))
        threshold: "0.7"
        ignoreNullValues: "false"
