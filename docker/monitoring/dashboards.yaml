apiVersion: 1
providers:
  - {name: kvbaton, type: file, options: {path: /etc/grafana/dashboards}}
