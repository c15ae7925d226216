# Gives each worker a GPU and the host's RDMA devices. KVBATON_CONFIG should name a file with `device: cuda`.
#   TORCH_BUILD=cu130 KVBATON_CONFIG=../configs/gpu.yaml \
#     docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up --build

x-rdma: &rdma
  devices: [/dev/infiniband:/dev/infiniband]
  cap_add: [IPC_LOCK]
  ulimits:
    memlock: -1
  ipc: host
  environment:
    UCX_TLS: ${UCX_TLS:-rc,cuda_copy,tcp}

services:
  prefill:
    <<: *rdma
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${PREFILL_GPU:-0}"]}]
  decode:
    <<: *rdma
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${DECODE_GPU:-1}"]}]
