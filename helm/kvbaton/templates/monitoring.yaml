{{- $router := dict "root" . "component" "router" }}
{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "kvbaton.name" $router }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  selector:
    matchLabels: {{- include "kvbaton.selector" $router | nindent 6 }}
  endpoints: [{port: http, path: /metrics, interval: 15s}]
{{- end }}

{{- range $component := list "prefill" "decode" }}
{{- $role := index $.Values $component }}
{{- $own := dict "root" $ "component" $component }}
{{- if $role.autoscaling.enabled }}
{{- if index $.Values.router.flags "auto-roles" }}
{{- fail "autoscaling and auto-roles exclude each other, since a switched worker stays in its first role's group" }}
{{- end }}
{{- $series := printf "{namespace=%q,service=%q,role=%q}" $.Release.Namespace (include "kvbaton.name" $router) $component }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "kvbaton.metadata" $own }}
spec:
  scaleTargetRef:
    name: {{ include "kvbaton.name" $own }}
    {{- if gt (int $role.hosts) 1 }}
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    {{- end }}
  minReplicaCount: {{ max $role.replicas 1 }}
  maxReplicaCount: {{ $role.autoscaling.maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "autoscaling needs prometheusUrl" $.Values.prometheusUrl | quote }}
        threshold: {{ toJson $role.autoscaling.requestsPerWorker | quote }}
        # Every router exports every worker's series, so each worker is counted once.
        # A decode worker's waiting requests are mostly waiting for prefill, so they are not its load.
        query: >-
          sum(max by (worker) (kvbaton:num_requests_running{{ $series }}
          {{- if eq $component "prefill" }} + kvbaton:num_requests_waiting{{ $series }}{{ end }}))
{{- end }}
{{- end }}
