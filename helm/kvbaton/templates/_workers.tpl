{{/* Takes the root. Changes whenever the workers' fingerprint may have. */}}
{{- define "kvbaton.weightsDigest" -}}
{{- $values := .Values }}
{{- $inputs := list $values.image.name $values.model $values.workers.flags $values.prefill.flags $values.decode.flags }}
{{- append $inputs (include "kvbaton.tpSlices" .) | toJson | sha256sum | trunc 8 }}
{{- end }}

{{/*
Takes the root. A worker with another fingerprint joins only under a name that the deployment has never had, so
without one a rolling update would stall. The revision makes a return to earlier values a new name too.
*/}}
{{- define "kvbaton.weightVersion" -}}
{{- $name := include "kvbaton.name" (dict "root" . "component" "weights") }}
{{- $installed := lookup "v1" "ConfigMap" .Release.Namespace $name | dig "data" "version" "" }}
{{- $digest := include "kvbaton.weightsDigest" . }}
{{- if .Values.weightVersion }}{{ .Values.weightVersion }}
{{- else if hasPrefix $digest $installed }}{{ $installed }}
{{- else }}{{ $digest }}-{{ .Release.Revision }}
{{- end }}
{{- end }}

{{/* Takes a role's values as `role`, and `root`. With the other degrees it makes a rank for each GPU, by default. */}}
{{- define "kvbaton.tpSize" -}}
{{- $flags := merge dict .role.flags .root.Values.workers.flags }}
{{- $others := mul (index $flags "dp-size" | default 1) (index $flags "pp-size" | default 1) }}
{{- if index $flags "enable-dp-attention" }}{{ fail "leave enable-dp-attention out: dp-size alone divides the GPUs" }}{{ end }}
{{- index $flags "tp-size" | default (max 1 (div (mul .role.hosts (max .role.gpus 1)) $others)) | int }}
{{- end }}

{{/* Takes the root. The least common multiple of the roles' degrees, so that both have the same bits. */}}
{{- define "kvbaton.tpSlices" -}}
{{- $prefill := include "kvbaton.tpSize" (dict "root" . "role" .Values.prefill) | int }}
{{- $decode := include "kvbaton.tpSize" (dict "root" . "role" .Values.decode) | int }}
{{- range untilStep $decode (mul $prefill $decode | add1 | int) $decode }}
{{- if eq (mod . $prefill) 0 }}{{ . }}{{ break }}{{ end }}
{{- end }}
{{- end }}

{{/*
Takes a role's values as `role`, and the `limits` for its devices. A pod that requests nothing is the first to be evicted.
A resource that has a limit gets no default request, since Kubernetes then requests the limit.
*/}}
{{- define "kvbaton.workerResources" -}}
{{- $resources := merge (deepCopy (.role.pod.resources | default dict)) (dict "limits" .limits) }}
{{- $shares := max .role.gpus 1 }}
{{- range $name, $amount := dict "cpu" (mul 2 $shares) "memory" (printf "%dGi" (mul 4 $shares)) }}
{{- if not (hasKey ($resources.limits | default dict) $name) }}
{{- $_ := merge $resources (dict "requests" (dict $name $amount)) }}
{{- end }}
{{- end }}
{{- toJson $resources }}
{{- end }}

{{/* Takes `root`, `component` (the role), and `follows` for the hosts after a worker's first. */}}
{{- define "kvbaton.workerPod" -}}
{{- $values := .root.Values }}
{{- $role := index $values .component }}
{{- $workers := $values.workers }}

{{- $flags := include "kvbaton.clusterFlags" .root | fromYaml }}
{{- $_ := merge $flags (dict "disaggregation-mode" .component "host" "$(POD_IP)" "port" 8100 "health-port" 8101) }}
{{- $_ := merge $flags (dict "model-path" $values.model "weight-version" (include "kvbaton.weightVersion" .root)) }}
{{- $_ := set $flags "tp-size" (include "kvbaton.tpSize" (dict "root" .root "role" $role)) }}
{{- $_ := set $flags "tp-slices" (include "kvbaton.tpSlices" .root) }}
{{- if gt (int $role.hosts) 1 }}
{{- $_ := set $flags "nnodes" $role.hosts }}
{{- $_ := set $flags "node-rank" (ternary "$(LWS_WORKER_INDEX)" "0" .follows) }}
{{- $_ := set $flags "dist-init-addr" (ternary "$(LWS_LEADER_ADDRESS):7000" "$(POD_IP):7000" .follows) }}
{{- end }}

{{- /* Pods share neither memory nor GPUs, so UCX must not try its transports for one host. */}}
{{- /* NIXL refuses a list without cuda_copy on any node that has an NVIDIA card, even in a pod that has none. */}}
{{- $transports := list "tcp" "cuda_copy" }}
{{- $limits := dict }}
{{- if $role.gpus }}
{{- $_ := set $flags "device" "cuda" }}
{{- $_ := set $limits $workers.gpuResource $role.gpus }}
{{- end }}
{{- if $workers.rdmaResource }}
{{- $_ := set $limits $workers.rdmaResource $workers.rdmaDevices }}
{{- $transports = prepend $transports "ib" }}
{{- end }}

{{- $pod := dict "root" .root "component" .component "pod" $role.pod "command" "worker" }}
{{- $_ := set $pod "flags" (mergeOverwrite $flags $workers.flags $role.flags) }}
{{- $_ := set $pod "secrets" (list "KVBATON_HICACHE_STORAGE" "HF_TOKEN") }}
{{- $_ := set $pod "env" (dict "UCX_TLS" (join "," $transports)) }}
{{- $_ := set $pod "capabilities" (ternary (list "IPC_LOCK") list (ne $workers.rdmaResource "")) }}
{{- include "kvbaton.pod" $pod }}
  containers:
    - {{ include "kvbaton.container" $pod | indent 6 | trim }}
      resources: {{ include "kvbaton.workerResources" (dict "role" $role "limits" $limits) }}
      {{- if not .follows }}
      startupProbe:
        httpGet: {path: /health, port: 8101}
        periodSeconds: 5
        failureThreshold: {{ div $workers.startupSeconds 5 }}
      readinessProbe:
        httpGet: {path: /health, port: 8101}
        timeoutSeconds: 5
      livenessProbe: # it fails during a drain too, so it outwaits one
        httpGet: {path: /health, port: 8101}
        timeoutSeconds: 5
        failureThreshold: {{ div $values.drainSeconds 10 | add 6 }}
      {{- end }}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: shm, mountPath: /dev/shm}
        {{- range $workers.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - name: cache
      {{- if $workers.cacheClaim }}
      persistentVolumeClaim: {claimName: {{ $workers.cacheClaim | quote }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: shm # NCCL needs more than a container's 64 MB
      emptyDir: {medium: Memory}
    {{- range $workers.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
