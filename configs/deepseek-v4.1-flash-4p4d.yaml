# DeepSeek-V4.1-Flash on one host of 8 H200s. Checked by `kvbaton worker --dry-run`; never run on GPUs.
#   kvbaton serve --config configs/deepseek-v4.1-flash-4p4d.yaml
# Leave 203 GB of the host's memory free for Engram's tables, which all its ranks map from the checkpoint.
version: 1
model-path: deepseek-ai/DeepSeek-V4.1-Flash-1017
prefill-workers: 1
decode-workers: 1

device: cuda
tp-size: 4
device-memory: 141 # for --dry-run only
mem-fraction-static: 0.85 # the rest is for activations, rotation tables, index scores and CUDA graphs
kv-cache-dtype: fp8_e4m3
chunked-prefill-size: 4096
max-running-requests: 128
hicache-size: 64 # pinned host memory, on rank 0
