# Kimi K2.5 in int4 on 1 + 1 hosts of 8 H200s: pipelined prefill into data-parallel decode.
# Checked by `kvbaton worker --dry-run`; never run on GPUs. With the same KVBATON_CLUSTER_SECRET everywhere:
#   kvbaton bootstrap --config FILE
#   kvbaton router --config FILE
#   kvbaton worker --config FILE --disaggregation-mode prefill --pp-size 8
#   kvbaton worker --config FILE --disaggregation-mode decode --dp-size 8
version: 1
model-path: moonshotai/Kimi-K2.5
host: 0.0.0.0 # the API too, so set KVBATON_API_KEY
bootstrap: decode-host:8998
min-workers: 9 # the prefill worker, and each decode group

device: cuda
device-memory: 141 # for --dry-run only
mem-fraction-static: 0.85 # the rest is for activations and CUDA graphs
kv-cache-dtype: fp8_e4m3
page-size: 64
chunked-prefill-size: 2048
max-running-requests: 64 # in each group
hicache-size: 32 # host memory, for each group
