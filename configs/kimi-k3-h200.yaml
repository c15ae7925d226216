# Kimi K3 on 2 + 4 hosts of 8 H200s: pipelined prefill into data-parallel decode, with tensor parallelism in each host.
# Checked by `kvbaton worker --dry-run`; never run on GPUs. With the same KVBATON_CLUSTER_SECRET everywhere:
#   kvbaton bootstrap --config FILE
#   kvbaton router --config FILE
#   kvbaton worker --config FILE --disaggregation-mode prefill --pp-size 2 --nnodes 2
#   kvbaton worker --config FILE --disaggregation-mode decode --dp-size 4 --nnodes 4
# Run a worker's command on each of its hosts, with --node-rank and --dist-init-addr.
version: 1
model-path: moonshotai/Kimi-K3
host: 0.0.0.0 # the API too, so set KVBATON_API_KEY
bootstrap: decode-host:8998
min-workers: 5 # the prefill worker, and each decode group

device: cuda
tp-size: 8 # so each rank holds an eighth of the recurrent state
device-memory: 141 # for --dry-run only
mem-fraction-static: 0.85 # the rest is for activations and CUDA graphs
kv-cache-dtype: fp8_e4m3
chunked-prefill-size: 4096
max-running-requests: 64 # in each group
hicache-size: 128 # host memory, for each group
