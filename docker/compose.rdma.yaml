# Gives each worker the host's RDMA devices. Name it after compose.gpu.yaml, and only where /dev/infiniband exists.

x-rdma: &rdma
  devices: [/dev/infiniband:/dev/infiniband]
  cap_add: [IPC_LOCK]
  ulimits:
    memlock: -1
  environment:
    UCX_TLS: ${UCX_TLS:-rc,tcp,cuda_copy,cuda_ipc}

services:
  prefill: *rdma
  decode: *rdma
