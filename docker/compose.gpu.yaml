# Gives each worker a GPU. KVBATON_CONFIG should name a file with `device: cuda`.
#   TORCH_BUILD=cu130 KVBATON_CONFIG=../configs/gpu.yaml \
#     docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up --build

# Pages go from GPU to GPU by CUDA IPC. For that, each container must reach the other's GPU and shared memory,
# and their process ids must differ.
x-gpu: &gpu
  ipc: host
  pid: host
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, capabilities: [gpu], count: all}]

services:
  prefill:
    <<: *gpu
    environment:
      CUDA_VISIBLE_DEVICES: ${PREFILL_GPU:-0}
      UCX_TLS: ${UCX_TLS:-tcp,cuda_copy,cuda_ipc}
  decode:
    <<: *gpu
    environment:
      CUDA_VISIBLE_DEVICES: ${DECODE_GPU:-1}
      UCX_TLS: ${UCX_TLS:-tcp,cuda_copy,cuda_ipc}
