# Two physical hosts. UCX picks its own ports, so the workers use the host's network.
# On both, export the same KVBATON_CLUSTER_SECRET, and PREFILL_HOST, DECODE_HOST and BOOTSTRAP_HOST (= DECODE_HOST).
#   both hosts:    docker compose -f docker/compose.yaml build
#   decode host:   docker compose -f docker/compose.yaml -f docker/compose.two-hosts.yaml up bootstrap router decode
#   prefill host:  docker compose -f docker/compose.yaml -f docker/compose.two-hosts.yaml up prefill

services:
  bootstrap:
    network_mode: host
  prefill:
    network_mode: host
  decode:
    network_mode: host
