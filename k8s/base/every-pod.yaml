apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 3900
  template:
    spec:
      enableServiceLinks: false # or the Service named triptych would set TRIPTYCH_PORT
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: triptych
          image: triptych
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          env:
            - name: TRIPTYCH_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: triptych, key: cluster-secret}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: triptych, key: hf-token, optional: true}
            - {name: HOME, value: /tmp}
            - {name: XDG_CACHE_HOME, value: /cache} # models, and compiled kernels
          ports:
            - {name: metrics, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 4
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: registry, mountPath: /etc/triptych, readOnly: true}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {sizeLimit: 16Gi}} # a router keeps media files here until they are decoded
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        - {name: registry, configMap: {name: triptych-registry}}
