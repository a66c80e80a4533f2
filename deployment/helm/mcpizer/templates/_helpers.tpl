{{- define "mcpizer.name" -}}
{{ ternary .Release.Name (printf "%s-mcpizer" .Release.Name) (contains "mcpizer" .Release.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "mcpizer.selector" -}}
app.kubernetes.io/name: mcpizer
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "mcpizer.metadata" -}}
name: {{ include "mcpizer.name" . }}
labels:
  {{- include "mcpizer.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/*
The memory that the flags allow, in MiB: 96 for the program and its queues, three copies of the
bytes in flight, and 48 KiB for each connection with a call.
*/}}
{{- define "mcpizer.memoryMiB" -}}
{{- with .Values.limits }}
{{- add 96 (mul 3 .bytesInFlightMiB) (div (add (mul 48 .connections) 1023) 1024) .extraMemoryMiB }}
{{- end }}
{{- end }}

{{/* The environment, as a map. */}}
{{- define "mcpizer.env" -}}
{{- $limits := dict
  "MCPIZER_MAX_BYTES_IN_FLIGHT" (printf "%dMiB" (int .Values.limits.bytesInFlightMiB))
  "MCPIZER_MAX_RESULT" (printf "%dMiB" (int .Values.limits.resultMiB))
  "MCPIZER_MAX_CONNECTIONS" (int .Values.limits.connections) }}
{{- range keys $limits }}
{{- if hasKey $.Values.env . }}
{{- fail (printf "env.%s would not fit the memory limit: set it under `limits`" .) }}
{{- end }}
{{- end }}
{{- $shutdown := dict
  "MCPIZER_SHUTDOWN_DELAY" (printf "%ds" (int .Values.shutdown.delaySeconds))
  "MCPIZER_SHUTDOWN_TIMEOUT" (printf "%ds" (int .Values.shutdown.timeoutSeconds)) }}
{{- range keys $shutdown }}
{{- if hasKey $.Values.env . }}
{{- fail (printf "env.%s would not fit the grace period: set it under `shutdown`" .) }}
{{- end }}
{{- end }}
{{- $defaults := dict
  "MCPIZER_PUBLIC_URL" .Values.publicUrl
  "MCPIZER_MASTER_KEY" "env://MASTER_KEY"
  "MCPIZER_METRICS" "0.0.0.0:9464" }}
{{- if .Values.shadowPolicy }}
{{- $_ := set $defaults "MCPIZER_SHADOW_POLICY" "shadow-policy.yaml" }}
{{- end }}
{{- if .Values.serviceAccountToken.audience }}
{{- $_ := set $defaults "VAULT_KUBERNETES_TOKEN_FILE" "/var/run/secrets/mcpizer/token" }}
{{- end }}
{{- mergeOverwrite $defaults .Values.env $limits $shutdown | toYaml }}
{{- end }}
