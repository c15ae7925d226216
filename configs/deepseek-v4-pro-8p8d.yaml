# DeepSeek-V4-Pro on two hosts of 8 GPUs with 141 GB each. Checked by `kvbaton worker --dry-run`; never run on GPUs.
# With the same KVBATON_CLUSTER_SECRET everywhere:
#   decode host:   kvbaton bootstrap --config FILE
#                  kvbaton router --config FILE
#                  kvbaton worker --config FILE --disaggregation-mode decode
#   prefill host:  kvbaton worker --config FILE --disaggregation-mode prefill
version: 1
model-path: deepseek-ai/DeepSeek-V4-Pro-0813 # it drafts with DSpark
host: 0.0.0.0 # the API too, so set KVBATON_API_KEY
bootstrap: decode-host:8998
min-workers: 2

device: cuda
tp-size: 8 # on 80 GB cards add pp-size: 2 and nnodes: 2, with --node-rank and --dist-init-addr
device-memory: 141 # for --dry-run only
mem-fraction-static: 0.91 # the rest is for activations, rotation tables, index scores and CUDA graphs
kv-cache-dtype: fp8_e4m3
chunked-prefill-size: 4096
max-running-requests: 128
hicache-size: 64 # pinned host memory, on rank 0
