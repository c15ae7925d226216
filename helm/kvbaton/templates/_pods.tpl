{{/* What all the pods share. Each helper takes a dict with `root` and `component`, unless it says otherwise. */}}

{{- define "kvbaton.name" -}}
{{ .root.Release.Name | trunc 36 | trimSuffix "-" }}-{{ .component }}
{{- end }}

{{- define "kvbaton.selector" -}}
app.kubernetes.io/name: kvbaton
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{- define "kvbaton.metadata" -}}
metadata:
  name: {{ include "kvbaton.name" . }}
  labels: {{- include "kvbaton.selector" . | nindent 4 }}
{{- end }}

{{/* Takes a dict of flags. Helm reads every number as a float, and only toJson writes a large one in full. */}}
{{- define "kvbaton.arguments" -}}
{{- range $name, $value := . }}
{{- if kindIs "slice" $value }}
- {{ printf "--%s=%s" $name (toJson $value) | quote }}
{{- else if kindIs "bool" $value }}
{{- if $value }}
- --{{ $name }}
{{- end }}
{{- else if ne (toString $value) "" }}
- {{ printf "--%s=%s" $name (ternary $value (toJson $value) (kindIs "string" $value)) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* Also takes `pod`, `command`, `flags`, `secrets` (the keys that it needs) and `env`. */}}
{{- define "kvbaton.container" -}}
{{- $values := .root.Values }}
{{- $secret := $values.secrets.existingSecret | default (include "kvbaton.name" (dict "root" .root "component" "secrets")) -}}
name: {{ .component }}
image: {{ $values.image.name | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
args:
  - {{ .command }}
  {{- include "kvbaton.arguments" .flags | indent 2 }}
env:
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  - name: KVBATON_CLUSTER_SECRET
    valueFrom: {secretKeyRef: {name: {{ $secret }}, key: KVBATON_CLUSTER_SECRET}}
  {{- range .secrets }}
  - name: {{ . }}
    valueFrom: {secretKeyRef: {name: {{ $secret }}, key: {{ . }}, optional: true}}
  {{- end }}
  {{- range $name, $value := merge dict (.pod.env | default dict) (.env | default dict) }}
  - {name: {{ $name | quote }}, value: {{ $value | quote }}}
  {{- end }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL], add: {{ .capabilities | default list | toJson }}}
{{- end }}

{{/* Also takes `pod`. Its containers follow. */}}
{{- define "kvbaton.pod" -}}
metadata:
  labels: {{- include "kvbaton.selector" . | nindent 4 }}
  annotations: {{ merge dict (.pod.annotations | default dict) (.annotations | default dict) | toJson }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add .root.Values.drainSeconds 15 }}
  imagePullSecrets: {{ toJson .root.Values.image.pullSecrets }}
  securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
  {{- range $key, $value := pick .pod "nodeSelector" "tolerations" "affinity" }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
{{- end }}

{{/* Takes the root. */}}
{{- define "kvbaton.clusterFlags" -}}
bootstrap: {{ include "kvbaton.name" (dict "root" . "component" "bootstrap") }}:8998
drain-timeout: {{ int .Values.drainSeconds }}
otlp-traces-endpoint: {{ .Values.otlpTracesEndpoint | quote }}
{{- end }}
