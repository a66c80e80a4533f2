apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "mcpizer.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "mcpizer.selector" . | nindent 6 }}
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  template:
    metadata:
      labels:
        {{- include "mcpizer.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      # Otherwise a Service named mcpizer sets MCPIZER_PORT, the variable of --port, to a URL.
      enableServiceLinks: false
      # The last 10 s are for closing the upstreams and the audit recorders.
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.timeoutSeconds 10 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "mcpizer.selector" . | nindent 14 }}
      containers:
        - name: mcpizer
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          env:
            # Without this key each replica would have a store of its own, and lose it with its pod.
            - name: MCPIZER_STORE
              valueFrom:
                secretKeyRef: { name: {{ quote .Values.existingSecret }}, key: MCPIZER_STORE }
            {{- range $name, $value := include "mcpizer.env" . | fromYaml }}
            - { name: {{ quote $name }}, value: {{ ternary $value (toJson $value) (kindIs "string" $value) | toJson }} }
            {{- end }}
          envFrom:
            - secretRef: { name: {{ quote .Values.existingSecret }} }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: metrics, containerPort: 9464 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: {{ .Values.readinessPath }}, port: http }
            timeoutSeconds: 6
          resources:
            requests: {{ toJson .Values.requests }}
            limits: { memory: {{ include "mcpizer.memoryMiB" . }}Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: policy, mountPath: /etc/mcpizer, readOnly: true }
            - { name: home, mountPath: /home/nonroot }
            - { name: tmp, mountPath: /tmp }
            {{- if .Values.serviceAccountToken.audience }}
            - { name: token, mountPath: /var/run/secrets/mcpizer, readOnly: true }
            {{- end }}
            {{- if .Values.credentialsSecret }}
            - { name: credentials, mountPath: /etc/mcpizer-credentials, readOnly: true }
            {{- end }}
      volumes:
        - name: policy
          configMap: { name: {{ .Values.existingConfigMap | default (include "mcpizer.name" .) | quote }} }
        - { name: home, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        {{- with .Values.serviceAccountToken.audience }}
        - name: token
          projected:
            sources:
              - serviceAccountToken: { path: token, audience: {{ quote . }} }
        {{- end }}
        {{- with .Values.credentialsSecret }}
        - name: credentials
          secret: { secretName: {{ quote . }} }
        {{- end }}
