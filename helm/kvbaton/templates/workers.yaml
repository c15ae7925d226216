apiVersion: v1
kind: ConfigMap
{{ include "kvbaton.metadata" (dict "root" . "component" "weights") }}
data:
  version: {{ include "kvbaton.weightVersion" . | quote }}

{{- range $component := list "prefill" "decode" }}
{{- $role := index $.Values $component }}
{{- $own := dict "root" $ "component" $component "follows" false }}
---
{{- if eq (int $role.hosts) 1 }}
apiVersion: apps/v1
kind: Deployment
{{ include "kvbaton.metadata" $own }}
spec:
  selector:
    matchLabels: {{- include "kvbaton.selector" $own | nindent 6 }}
  strategy: {type: RollingUpdate, rollingUpdate: {{ toJson $.Values.workers.rollout }}}
  progressDeadlineSeconds: {{ add $.Values.workers.startupSeconds 600 }}
  template: {{- include "kvbaton.workerPod" $own | nindent 4 }}
{{- else }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
{{ include "kvbaton.metadata" $own }}
spec:
  startupPolicy: LeaderCreated # the leader is ready only once the others have joined it
  rolloutStrategy: {type: RollingUpdate, rollingUpdateConfiguration: {{ toJson $.Values.workers.rollout }}}
  leaderWorkerTemplate:
    size: {{ $role.hosts }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "kvbaton.workerPod" $own | nindent 6 }}
    workerTemplate: {{- include "kvbaton.workerPod" (dict "root" $ "component" $component "follows" true) | nindent 6 }}
{{- end }}
  {{- if not $role.autoscaling.enabled }}
  replicas: {{ $role.replicas }}
  {{- end }}
{{- end }}
