# Set the image, the volume that holds the model, and the resources. docs/deploying.md explains the rest.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ragbag
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app: ragbag}
  template:
    metadata:
      labels: {app: ragbag}
    spec:
      # Otherwise the Service below sets RAGBAG_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # More than --stop-delay and --drain-timeout together.
      terminationGracePeriodSeconds: 30
      containers:
        - name: ragbag
          image: ragbag:0.1.0
          args:
            - serve
            - /models/model.ragbag
            - --watch
            - --strict-reload
            - --workers=2
            - --http-port=8000
            - --metrics-port=8002
            - --stop-delay=10
            - --drain-timeout=10
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            # A reload holds two models.
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
---
apiVersion: v1
kind: Service
metadata:
  name: ragbag
spec:
  # The name then resolves to every ready pod, and clients spread their calls over them.
  clusterIP: None
  selector: {app: ragbag}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ragbag
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: ragbag}
