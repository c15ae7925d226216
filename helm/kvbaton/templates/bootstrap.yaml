{{- $own := dict "root" . "component" "bootstrap" "pod" .Values.bootstrap.pod "command" "bootstrap" }}
{{- $_ := set $own "flags" (dict "host" "$(POD_IP)" "port" 8998 "health-port" 8999) -}}
apiVersion: apps/v1
kind: Deployment
{{ include "kvbaton.metadata" $own }}
spec:
  replicas: 1
  strategy: {type: Recreate} # two at once could disagree, and requests go on without any
  selector:
    matchLabels: {{- include "kvbaton.selector" $own | nindent 6 }}
  template: {{- include "kvbaton.pod" $own | nindent 4 }}
      containers:
        - {{ include "kvbaton.container" $own | indent 10 | trim }}
          resources: {{ .Values.bootstrap.pod.resources | default dict | toJson }}
          readinessProbe:
            httpGet: {path: /health, port: 8999}
          livenessProbe:
            httpGet: {path: /health, port: 8999}
            failureThreshold: 6
---
apiVersion: v1
kind: Service
{{ include "kvbaton.metadata" $own }}
spec:
  publishNotReadyAddresses: true # before it is ready, it learns the deployment from the workers' heartbeats
  selector: {{- include "kvbaton.selector" $own | nindent 4 }}
  ports: [{name: control, port: 8998}]
