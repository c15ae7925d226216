# DeepSeek-V4-Flash on one host of 8 GPUs with 80 GB each. Checked by `kvbaton worker --dry-run`; never run on GPUs.
#   kvbaton serve --config configs/deepseek-v4-flash-4p4d.yaml
version: 1
model-path: deepseek-ai/DeepSeek-V4-Flash-0731 # it drafts with DSpark
prefill-workers: 1
decode-workers: 1

device: cuda
tp-size: 4
device-memory: 80 # for --dry-run only
mem-fraction-static: 0.85 # the rest is for activations, rotation tables, index scores and CUDA graphs
kv-cache-dtype: fp8_e4m3
# page-size: 512 # for chat: prefixes hit every 512 tokens instead of every 2,048, at 2.4 times the bytes a token
chunked-prefill-size: 4096
max-running-requests: 128
hicache-size: 64 # pinned host memory, on rank 0
