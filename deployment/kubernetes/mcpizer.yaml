# Two replicas that share PostgreSQL. docs/deploying.md has the steps.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mcpizer
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: mcpizer }
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: mcpizer }
    spec:
      automountServiceAccountToken: false
      # Otherwise the Service below sets MCPIZER_PORT, which is the variable of --port, to a URL.
      enableServiceLinks: false
      # The shutdown delay, 20 s for in-flight calls, and 10 s to close upstreams and recorders.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: mcpizer }
      containers:
        - name: mcpizer
          image: registry.example.com/mcpizer:0.1.0
          env:
            - { name: MCPIZER_PUBLIC_URL, value: "https://mcp.example.com" }
            - { name: MCPIZER_MASTER_KEY, value: "env://MASTER_KEY" }
            - { name: MCPIZER_METRICS, value: "0.0.0.0:9464" }
            # The pod keeps serving after SIGTERM, until it has been removed from the Service.
            - { name: MCPIZER_SHUTDOWN_DELAY, value: "5s" }
          # MCPIZER_STORE, MASTER_KEY, and the variables that the policy's env:// references name.
          # With MCPIZER_USAGE too, limits are counted in that Redis.
          envFrom:
            - secretRef: { name: mcpizer }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: metrics, containerPort: 9464 }
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /ready, port: http }
            timeoutSeconds: 6
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            # What the default --max-bytes-in-flight and --max-connections allow.
            limits: { memory: 1632Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: policy, mountPath: /etc/mcpizer, readOnly: true }
            - { name: home, mountPath: /home/nonroot }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: policy, configMap: { name: mcpizer } }
        - { name: home, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: mcpizer
spec:
  selector: { app.kubernetes.io/name: mcpizer }
  ports:
    - { name: http, port: 80, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mcpizer
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: mcpizer }
