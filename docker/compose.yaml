# A prefill node, a decode node, the router and the bootstrap service. See docs/guides/docker.md.
#   export KVBATON_CLUSTER_SECRET=$(openssl rand -hex 16)
#   docker compose -f docker/compose.yaml up --build

x-kvbaton: &kvbaton
  image: kvbaton:${TORCH_BUILD:-cpu}
  pull_policy: never # the bootstrap service builds it, once for all four
  init: true
  restart: unless-stopped
  stop_grace_period: 40s
  environment: &environment
    KVBATON_CLUSTER_SECRET: ${KVBATON_CLUSTER_SECRET:?set it to 16 or more random characters}
    KVBATON_API_KEY: ${KVBATON_API_KEY:-}
    KVBATON_ADMIN_API_KEY: ${KVBATON_ADMIN_API_KEY:-}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - models:/cache
    - ${KVBATON_CONFIG:-../configs/default.yaml}:/etc/kvbaton.yaml:ro

x-health: &health
  interval: 5s
  timeout: 5s
  start_period: 15m # the first start downloads and converts the model

services:
  bootstrap:
    <<: *kvbaton
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        TORCH_BUILD: ${TORCH_BUILD:-cpu}
    command: [bootstrap, --host=0.0.0.0, --port=8998, --health-port=8999]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8999/health', timeout=3)"]

  prefill:
    <<: *kvbaton
    command:
      - worker
      - --disaggregation-mode=prefill
      - --config=/etc/kvbaton.yaml
      - --bootstrap=${BOOTSTRAP_HOST:-bootstrap}:8998
      - --host=0.0.0.0
      - --port=8100
      - --health-port=8101
      - --advertise-host=${PREFILL_HOST:-prefill}
    environment:
      <<: *environment
      # Containers share neither memory nor process ids. NIXL wants cuda_copy on any host that has an NVIDIA card.
      UCX_TLS: ${UCX_TLS:-tcp,cuda_copy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8101/health', timeout=3)"]

  decode:
    <<: *kvbaton
    command:
      - worker
      - --disaggregation-mode=decode
      - --config=/etc/kvbaton.yaml
      - --bootstrap=${BOOTSTRAP_HOST:-bootstrap}:8998
      - --host=0.0.0.0
      - --port=8200
      - --health-port=8201
      - --advertise-host=${DECODE_HOST:-decode}
    environment:
      <<: *environment
      UCX_TLS: ${UCX_TLS:-tcp,cuda_copy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8201/health', timeout=3)"]

  router:
    <<: *kvbaton
    command:
      - router
      - --config=/etc/kvbaton.yaml
      - --bootstrap=${BOOTSTRAP_HOST:-bootstrap}:8998
      - --host=0.0.0.0
      - --port=30000
      - --min-workers=2
    ports: ["${PUBLISH_ON:-127.0.0.1}:30000:30000"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:30000/health', timeout=3)"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes: ["./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kvbaton.json
    volumes:
      - ./monitoring/datasource.yaml:/etc/grafana/provisioning/datasources/kvbaton.yaml:ro
      - ./monitoring/dashboards.yaml:/etc/grafana/provisioning/dashboards/kvbaton.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/kvbaton.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  models:
