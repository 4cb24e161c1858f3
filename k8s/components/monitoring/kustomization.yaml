apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [scrape.yaml, alerts.yaml]
configMapGenerator:
  - name: triptych-dashboard
    files: [triptych.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
