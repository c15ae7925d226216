# DeepSeek-V4-Pro on 2 + 4 hosts of 8 H100s: pipelined prefill into data-parallel decode.
# Checked by `kvbaton worker --dry-run`; never run on GPUs. With the same KVBATON_CLUSTER_SECRET everywhere:
#   kvbaton bootstrap --config FILE
#   kvbaton router --config FILE
#   kvbaton worker --config FILE --disaggregation-mode prefill --pp-size 16 --nnodes 2
#   kvbaton worker --config FILE --disaggregation-mode decode --dp-size 32 --nnodes 4
# Run a worker's command on each of its hosts, with --node-rank and --dist-init-addr.
version: 1
model-path: deepseek-ai/DeepSeek-V4-Pro # with the DSpark layers of Pro-0813, a group cannot hold a whole context
host: 0.0.0.0 # the API too, so set KVBATON_API_KEY
bootstrap: decode-host:8998
min-workers: 33 # the prefill worker, and each decode group

device: cuda
device-memory: 80 # for --dry-run only
mem-fraction-static: 0.85 # the rest is for activations and index scores
kv-cache-dtype: fp8_e4m3
chunked-prefill-size: 2048
max-running-requests: 64 # in each group
hicache-size: 32 # host memory, for each group
