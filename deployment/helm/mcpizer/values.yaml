image:
  # Required. The image is not published, so build it and push it to your registry.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullSecrets: []

replicas: 2

# Required. The URL at which clients reach the gateway, such as https://mcp.example.com.
publicUrl: ""

# The texts of the policy and of its catalog. Pass them with --set-file, or name a ConfigMap that
# has the keys policy.yaml and catalog.yaml.
policy: ""
catalog: ""
shadowPolicy: ""
existingConfigMap: ""

# The Secret with MCPIZER_STORE, MASTER_KEY, and the variables that the policy references.
existingSecret: mcpizer

# Further variables, such as MCPIZER_*, OTEL_* and VAULT_*.
env: {}

# These set the gateway's flags, and the container's memory limit is computed from them.
limits:
  bytesInFlightMiB: 256
  resultMiB: 64
  connections: 4096
  # Memory for stdio servers, and for a policy of many thousand tools or grants.
  extraMemoryMiB: 0

requests:
  cpu: 100m
  memory: 128Mi

# These set the gateway's flags, and the pod's termination grace period is computed from them.
shutdown:
  # How long a pod keeps serving after SIGTERM, while it is removed from the Service.
  delaySeconds: 5
  # How long in-flight calls may then take.
  timeoutSeconds: 20

# /ready fails on every replica when Redis does. With /health, calls without a rate limit continue.
readinessPath: /ready

serviceAccountName: ""

# Mounts a token of the service account at /var/run/secrets/mcpizer/token, for Vault's Kubernetes
# login or Google's workload identity federation. It is valid only for this audience.
serviceAccountToken:
  audience: ""

# A Secret whose keys are mounted as files in /etc/mcpizer-credentials, such as a Google
# credentials file.
credentialsSecret: ""

ingress:
  enabled: false
  className: ""
  annotations: {}
  # The Secret with the certificate of publicUrl's host.
  tlsSecret: ""

networkPolicy:
  enabled: true
  # The NetworkPolicyPeers that may reach the gateway. The default is every source.
  clients: []
  # The peers that may reach the metrics, which have no authentication. The default is none.
  metricsClients: []
  # NetworkPolicyEgressRules for the upstreams, the store and the identity providers. DNS is added
  # to them. The default is every destination.
  egress: []

# Creates a PodMonitor for the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}

podAnnotations: {}
nodeSelector: {}
tolerations: []
