# One server on SQLite, in the benches' namespace, with the service account of kubernetes.yaml.
# Fill in the lab's URL and the image; docs/install.md has the steps.
apiVersion: v1
kind: ConfigMap
metadata: { name: benchyard }
data:
  benchyard.yaml: |
    listen: 0.0.0.0:7070
    data: /var/lib/benchyard/data
    lab: { url: "https://git.example.com/lab.git" }
    providers:
      cluster: { kind: kubernetes }
---
apiVersion: v1
kind: Service
metadata: { name: benchyard }
spec:
  selector: { app.kubernetes.io/name: benchyard-server }
  ports: [{ name: http, port: 7070, targetPort: http }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: benchyard }
spec:
  # More need `database` and `storage` in the settings.
  replicas: 1
  serviceName: benchyard
  selector: { matchLabels: { app.kubernetes.io/name: benchyard-server } }
  template:
    metadata: { labels: { app.kubernetes.io/name: benchyard-server } }
    spec:
      serviceAccountName: benchyard
      # The service would otherwise set variables whose names start with BENCHYARD_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 7070
        # Or each start would open the token's file to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          image: registry.example.com/benchyard:0.1.0
          # For secrets that the settings name with `env`.
          envFrom: [{ secretRef: { name: benchyard, optional: true } }]
          ports: [{ name: http, containerPort: 7070 }]
          # The first fetch of the lab, or an upgrade of the database, may take minutes.
          startupProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 2, failureThreshold: 300 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 5, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, timeoutSeconds: 5, periodSeconds: 5 }
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: settings, mountPath: /etc/benchyard }
            - { name: data, mountPath: /var/lib/benchyard }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: settings, configMap: { name: benchyard } }
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 50Gi } }
