# Gives each worker the host's RDMA devices. Name it after compose.gpu.yaml, and only where /dev/infiniband exists.
# UCX's `ib` covers InfiniBand, RoCE and AWS's EFA. For EFA, NIXL recommends its libfabric backend: put
# `disaggregation_transfer_backend: libfabric` in the KVBATON_CONFIG file, and add AWS's libfabric to the image.

x-rdma: &rdma
  devices: [/dev/infiniband:/dev/infiniband]
  cap_add: [IPC_LOCK]
  ulimits:
    memlock: -1
  environment:
    UCX_TLS: ${UCX_TLS:-ib,tcp,cuda_copy,cuda_ipc}

services:
  prefill: *rdma
  decode: *rdma
