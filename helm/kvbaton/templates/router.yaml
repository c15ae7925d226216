{{- $router := .Values.router }}
{{- $flags := merge (include "kvbaton.clusterFlags" . | fromYaml) (dict "host" "0.0.0.0" "port" 30000) }}
{{- $own := dict "root" . "component" "router" "pod" $router.pod "command" "router" }}
{{- $_ := set $own "flags" (mergeOverwrite $flags $router.flags) }}
{{- $_ := set $own "secrets" (list "KVBATON_API_KEY" "KVBATON_ADMIN_API_KEY") }}
{{- /* So that a new key restarts the routers. */}}
{{- $_ := set $own "annotations" (dict "checksum/keys" (pick .Values.secrets "apiKey" "adminApiKey" | toJson | sha256sum)) -}}
apiVersion: apps/v1
kind: Deployment
{{ include "kvbaton.metadata" $own }}
spec:
  replicas: {{ $router.replicas }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  progressDeadlineSeconds: {{ add .Values.workers.startupSeconds 600 }} # it is ready only once a decode worker is
  selector:
    matchLabels: {{- include "kvbaton.selector" $own | nindent 6 }}
  template: {{- include "kvbaton.pod" $own | nindent 4 }}
      containers:
        - {{ include "kvbaton.container" $own | indent 10 | trim }}
          resources: {{ $router.pod.resources | default dict | toJson }}
          ports: [{name: http, containerPort: 30000}]
          readinessProbe:
            httpGet: {path: /health, port: 30000}
            timeoutSeconds: 5
          livenessProbe: # not /health, since a restart of the router brings no worker back
            httpGet: {path: /, port: 30000}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # after SIGTERM it refuses new requests, so the Service must first stop sending to it
              exec: {command: [sleep, "5"]}
---
apiVersion: v1
kind: Service
{{ include "kvbaton.metadata" $own }}
spec:
  type: {{ $router.service.type }}
  selector: {{- include "kvbaton.selector" $own | nindent 4 }}
  ports: [{name: http, port: {{ $router.service.port }}, targetPort: http}]
