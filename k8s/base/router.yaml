apiVersion: apps/v1
kind: Deployment
metadata:
  name: triptych-router
  labels: {app.kubernetes.io/component: router}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/component: router}
    spec:
      terminationGracePeriodSeconds: 620 # more than the sleep and --drain-timeout-s
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: router}
      containers:
        - name: triptych
          args:
            - router
            - --host=0.0.0.0
            - --port=8000
            - --node=triptych-encode:9101
            - --node=triptych-prefill:9102
            - --node=triptych-decode:9103
          envFrom:
            - configMapRef: {name: triptych-settings}
            - configMapRef: {name: triptych-router}
          env:
            - name: TRIPTYCH_API_KEY
              valueFrom:
                secretKeyRef: {name: triptych, key: api-key}
            - name: TRIPTYCH_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: triptych, key: admin-key, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe: # ten minutes to download the tokenizer
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 120
          lifecycle:
            preStop: # a draining router refuses new requests, so let the Service drop it first
              sleep: {seconds: 10}
          resources:
            requests: {cpu: "1", memory: 2Gi, ephemeral-storage: 4Gi}
            limits: {memory: 8Gi}
---
apiVersion: v1
kind: Service
metadata: {name: triptych}
spec:
  selector: {app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: triptych-router}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: router}
