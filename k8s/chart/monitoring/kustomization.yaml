# The chart reads these files too, and Helm can read none outside it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [alerts.yaml]
configMapGenerator:
  - name: triptych-dashboard
    files: [triptych.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
