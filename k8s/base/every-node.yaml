# Nodes name no `replicas`, so applying again does not undo `kubectl scale` or an autoscaler.
apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  minReadySeconds: 35 # DNS may hide a new pod from the routers for 30 s, and the old one must outlast that
  template:
    spec:
      terminationGracePeriodSeconds: 30 # more than --handover-after-s
      containers:
        - name: triptych
          envFrom:
            - configMapRef: {name: triptych-settings}
          env:
            - name: TRIPTYCH_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: TRIPTYCH_THREADS # a pod with no CPU limit sees all the machine's cores
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          startupProbe: # an hour to download and load, before liveness counts
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 720
          resources:
            requests: {cpu: "2", memory: 6Gi, ephemeral-storage: 2Gi} # the last is for the model's files
            limits: {memory: 6Gi}
