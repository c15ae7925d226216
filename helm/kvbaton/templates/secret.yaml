{{- $given := .Values.secrets }}
{{- $keys := dict "KVBATON_API_KEY" $given.apiKey "KVBATON_ADMIN_API_KEY" $given.adminApiKey }}
{{- $_ := merge $keys (dict "KVBATON_HICACHE_STORAGE" $given.hicacheStorage "HF_TOKEN" $given.hfToken) }}
{{- if not $given.existingSecret }}
{{- $own := dict "root" . "component" "secrets" }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "kvbaton.name" $own) -}}
apiVersion: v1
kind: Secret
{{ include "kvbaton.metadata" $own }}
data:
  # An upgrade keeps it, or new pods could not talk to the old.
  KVBATON_CLUSTER_SECRET: {{ dig "data" "KVBATON_CLUSTER_SECRET" (randAlphaNum 32 | b64enc) $installed }}
  {{- range $key, $value := $keys }}
  {{- if $value }}
  {{ $key }}: {{ b64enc $value }}
  {{- end }}
  {{- end }}
{{- else if values $keys | compact }}
{{- fail "with secrets.existingSecret, the other secrets belong in that Secret" }}
{{- end }}
