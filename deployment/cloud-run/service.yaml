# Cloud Run with Firestore. Replace PROJECT, REGION and the URL. docs/deploying.md has the steps.
apiVersion: serving.knative.dev/v1
kind: Service
metadata:
  name: mcpizer
  annotations:
    # The gateway authenticates its callers, who have no Google identity.
    run.googleapis.com/invoker-iam-disabled: "true"
spec:
  template:
    metadata:
      annotations:
        autoscaling.knative.dev/maxScale: "4"
        # Reloads, clean-up and the audit queue run between requests.
        run.googleapis.com/cpu-throttling: "false"
    spec:
      serviceAccountName: mcpizer@PROJECT.iam.gserviceaccount.com
      # An open notification stream counts as a concurrent request, and ends at the timeout.
      containerConcurrency: 1000
      timeoutSeconds: 3600
      containers:
        - image: REGION-docker.pkg.dev/PROJECT/mcpizer/mcpizer:0.1.0
          args:
            - serve
            - /etc/mcpizer/policy/policy.yaml
            - --catalog=/etc/mcpizer/catalog/catalog.yaml
            - --http
            - --host=0.0.0.0
          env:
            - { name: MCPIZER_PUBLIC_URL, value: "https://mcp.example.com" }
            - { name: MCPIZER_STORE, value: "firestore://PROJECT/mcpizer" }
            # Cloud Run sends SIGKILL 10 s after SIGTERM, and needs no delay to remove an instance.
            - { name: MCPIZER_SHUTDOWN_DELAY, value: "0" }
            - { name: MCPIZER_SHUTDOWN_TIMEOUT, value: "5s" }
            # A pinned version: with `latest`, a new version would make all sealed records
            # unreadable.
            - name: MCPIZER_MASTER_KEY
              value: gcp-secrets://projects/PROJECT/secrets/mcpizer-master-key/versions/1
          ports:
            - { name: http1, containerPort: 8080 }
          startupProbe:
            httpGet: { path: /ready, port: 8080 }
            timeoutSeconds: 6
            periodSeconds: 6
            failureThreshold: 10
          livenessProbe:
            httpGet: { path: /health, port: 8080 }
          resources:
            # What the default --max-bytes-in-flight and containerConcurrency allow.
            limits: { cpu: "1", memory: 1Gi }
          volumeMounts:
            - { name: policy, mountPath: /etc/mcpizer/policy }
            - { name: catalog, mountPath: /etc/mcpizer/catalog }
      volumes:
        - name: policy
          secret:
            secretName: mcpizer-policy
            items: [{ key: latest, path: policy.yaml }]
        - name: catalog
          secret:
            secretName: mcpizer-catalog
            items: [{ key: latest, path: catalog.yaml }]
