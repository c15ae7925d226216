# Kimi K2 in FP8 on four hosts of 8 GPUs with 141 GB each. Checked by `kvbaton worker --dry-run`; never run on GPUs.
# With the same KVBATON_CLUSTER_SECRET everywhere, and N as 0 on a role's first host and 1 on its second:
#   decode-0:       kvbaton bootstrap --config FILE
#                   kvbaton router --config FILE
#   decode hosts:   kvbaton worker --config FILE --disaggregation-mode decode --dist-init-addr decode-0:7000 --node-rank N
#   prefill hosts:  kvbaton worker --config FILE --disaggregation-mode prefill --dist-init-addr prefill-0:7000 --node-rank N
version: 1
model-path: moonshotai/Kimi-K2-Instruct
host: 0.0.0.0 # the API too, so set KVBATON_API_KEY
bootstrap: decode-0:8998
min-workers: 2

device: cuda
tp-size: 16
nnodes: 2
device-memory: 141 # for --dry-run only
mem-fraction-static: 0.85 # the rest is for activations and CUDA graphs
kv-cache-dtype: fp8_e4m3
page-size: 64
chunked-prefill-size: 4096
max-running-requests: 128
hicache-size: 64 # pinned host memory, on rank 0
