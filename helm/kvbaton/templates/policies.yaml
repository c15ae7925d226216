{{- if .Values.networkPolicy.enabled }}
# The data path has no authentication, and picks its own ports. So only this release's pods may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvbaton.metadata" (dict "root" . "component" "data-path") }}
spec:
  podSelector:
    matchLabels: {{- include "kvbaton.selector" (dict "root" .) | nindent 6 }}
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [bootstrap, prefill, decode]}]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "kvbaton.selector" (dict "root" .) | nindent 14 }}
{{- end }}

{{- if .Values.disruptionBudget.enabled }}
{{- range list "router" "prefill" "decode" }}
{{- $own := dict "root" $ "component" . }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "kvbaton.metadata" $own }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvbaton.selector" $own | nindent 6 }}
{{- end }}
{{- end }}
