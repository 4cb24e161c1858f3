apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: triptych}
spec:
  groups:
    - name: triptych
      rules:
        - alert: TriptychNoRouter
          expr: absent(triptych_ready)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Prometheus reaches no router.
        - alert: TriptychNotReady
          expr: max by (job) (triptych_ready) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No router can serve a request. triptych status says what is missing.
        - alert: TriptychProcessDown
          expr: up == 0 and on (job) triptych_ready
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} does not answer."
        - alert: TriptychRestarting
          expr: changes(process_start_time_seconds{role=~"router|encode|prefill|decode|worker"}[30m]) > 2
          labels: {severity: warning}
          annotations:
            summary: "A process of the {{ $labels.role }} role keeps restarting."
        - alert: TriptychErrors
          expr: >-
            sum by (job) (rate(triptych_requests_total{status=~"5.."}[5m]))
            / sum by (job) (rate(triptych_requests_total[5m])) > 0.05
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: More than 5% of requests get a 5xx.
        - alert: TriptychOverloaded
          expr: sum by (job) (rate(triptych_refusals_total{reason="overloaded"}[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Queues are full. Add nodes to the role whose queue time is longest.
        - alert: TriptychFailovers
          expr: sum by (job, cause) (increase(triptych_failovers_total{cause!="drain"}[5m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Requests keep being resumed after faults of this kind: {{ $labels.cause }}."
        - alert: TriptychNodeStuck
          expr: triptych_step_age_seconds > 120
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "A node of the {{ $labels.role }} role has been in one step for minutes."
        - alert: TriptychSlowFirstToken
          expr: >-
            histogram_quantile(0.95, sum by (job, model, le) (
            rate(triptych_time_to_first_token_seconds_bucket{input="text", priority!="background"}[5m]))) > 2.5
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "One text request in twenty to {{ $labels.model }} waits over 2.5 s for its first token."
        - alert: TriptychSlowTokens
          expr: >-
            histogram_quantile(0.99, sum by (job, model, le) (
            rate(triptych_time_between_tokens_seconds_bucket{priority!="background"}[5m]))) > 0.25
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "One token in a hundred of {{ $labels.model }} takes over 0.25 s."
        - alert: TriptychKvFull
          expr: avg by (job, model) (triptych_kv_usage_ratio{role=~"decode|worker"}) > 0.9
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "The KV pools of {{ $labels.model }} are nearly full. Add decode nodes or workers."
        - alert: TriptychPreempting
          expr: sum by (job, role) (rate(triptych_preemptions_total[5m])) > 0.2
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.role }} nodes keep preempting requests for memory."
        - alert: TriptychFallback
          expr: max by (job, role) (triptych_fallbacks{kind="other"}) > 0
          for: 10m
          labels: {severity: info}
          annotations:
            summary: "A node of the {{ $labels.role }} role settled for less, such as slower kernels. See triptych status."
