# One pool of identical pods in place of three. The decode Deployment becomes it, so it keeps all that an overlay has
# given its language nodes.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {name: triptych-(encode|prefill)}
    patch: |
      $patch: delete
      apiVersion: v1
      kind: Any
      metadata: {name: any}
  - target: {kind: Deployment, name: triptych-router}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/args
        value: [router, --host=0.0.0.0, --port=8000, "--node=triptych-device:9101", "--node=triptych-device:9104"]
  - target: {kind: Deployment, name: triptych-decode}
    patch: |
      - {op: replace, path: /metadata/labels/app.kubernetes.io~1component, value: device}
      - {op: replace, path: /spec/selector/matchLabels/app.kubernetes.io~1component, value: device}
      - {op: replace, path: /spec/template/metadata/labels/app.kubernetes.io~1component, value: device}
      - {op: replace, path: /spec/template/spec/containers/0/args, value: [device, --port=9104, --encode-port=9101]}
      - op: replace
        path: /spec/template/spec/containers/0/ports
        value:
          - {name: node, containerPort: 9104}
          - {name: encode, containerPort: 9101}
          - {name: metrics, containerPort: 9090}
          - {name: encode-metrics, containerPort: 9091}
  - target: {kind: Service, name: triptych-decode}
    patch: |
      - {op: replace, path: /spec/selector/app.kubernetes.io~1component, value: device}
      - {op: replace, path: /spec/ports, value: [{name: node, port: 9104}, {name: encode, port: 9101}]}
  - target: {kind: PodDisruptionBudget, name: triptych-decode}
    patch: |
      - {op: replace, path: /spec/selector/matchLabels/app.kubernetes.io~1component, value: device}
  - target: {name: triptych-decode}
    patch: |
      - {op: replace, path: /metadata/name, value: triptych-device}
