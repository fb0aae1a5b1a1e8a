# Replicas that each keep a ledger on a volume of their own, scaled on capacity used.
# Set the image, and add [[tenants]] from `brim key` to the config: it reloads with no restart.
# Port 9000 shows every tenant's totals to any pod, until you add an admin key or a network policy.
# Port 8000 shows only the four vllm: gauges at /metrics, with no key, which is where llm-d polls them.
apiVersion: v1
kind: ConfigMap
metadata: {name: brim}
data:
  brim.toml: |
    [server]
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    admin = "0.0.0.0:9000"
    drain_ms = 100000

    [engine]
    process = "child"

    [ledger]
    path = "/data/brim.db"
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: brim}
spec:
  serviceName: brim-replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: brim}
  # A ledger outlives its replica, since reports need it.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
  template:
    metadata:
      labels: {app: brim}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9000"}
    spec:
      # The pause before stopping, drain_ms, and time to write the ledger.
      terminationGracePeriodSeconds: 130
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: brim
          image: brim
          args: [serve, --config, /config/brim.toml]
          env:
            - name: BRIM_REPLICA
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
            - {name: admin, containerPort: 9000}
          resources:
            # For the CUDA image, add nvidia.com/gpu: 1.
            limits: {cpu: "2", memory: 4Gi}
          # Up to half an hour to download and load the model.
          startupProbe:
            httpGet: {path: /health, port: admin}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health/live, port: admin}
            timeoutSeconds: 5
          lifecycle:
            # Until routers have heard that the pod is going.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /config}
      volumes:
        - name: config
          configMap: {name: brim}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata: {name: brim-replicas}
spec:
  clusterIP: None
  selector: {app: brim}
  ports:
    - {name: http, port: 8000}
---
apiVersion: v1
kind: Service
metadata: {name: brim}
spec:
  selector: {app: brim}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}
---
# It needs the gauge in the custom metrics API, as prometheus-adapter's default rules offer it.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: brim}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: brim}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: brim_capacity_used_ratio}
        target: {type: AverageValue, averageValue: 600m}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600}
