# DeepSeek-V4.1-Flash on 1 + 1 hosts of 8 H100s: two stages of prefill into data-parallel decode.
# Checked by `kvbaton worker --dry-run`; never run on GPUs. With the same KVBATON_CLUSTER_SECRET everywhere:
#   kvbaton bootstrap --config FILE
#   kvbaton router --config FILE
#   kvbaton worker --config FILE --disaggregation-mode prefill --tp-size 4 --pp-size 2
#   kvbaton worker --config FILE --disaggregation-mode decode --tp-size 4 --dp-size 2
# Leave 203 GB of each host's memory free for Engram's tables, which all its ranks map from the checkpoint.
version: 1
model-path: deepseek-ai/DeepSeek-V4.1-Flash-1017
host: 0.0.0.0 # the API too, so set KVBATON_API_KEY
bootstrap: decode-host:8998
min-workers: 3 # the prefill worker, and each decode group

device: cuda
device-memory: 80 # for --dry-run only
mem-fraction-static: 0.8 # the rest is for activations, rotation tables, index scores and CUDA graphs
kv-cache-dtype: fp8_e4m3
chunked-prefill-size: 4096
max-running-requests: 64 # in each group
hicache-size: 32 # host memory, for each group
