# GLM-5 in NVFP4 on one host of 8 B200s, four for prefill and four for decode.
# Checked by `kvbaton worker --dry-run`; never run on GPUs.
#   kvbaton serve --config configs/glm-5-nvfp4-b200.yaml
version: 1
model-path: nvidia/GLM-5-NVFP4
prefill-workers: 1
decode-workers: 1
tool-call-parser: glm

device: cuda
tp-size: 4
device-memory: 180 # for --dry-run only
mem-fraction-static: 0.88 # the rest is for activations, index scores and CUDA graphs
kv-cache-dtype: fp8_e4m3
page-size: 64
chunked-prefill-size: 4096
max-running-requests: 128
hicache-size: 64 # pinned host memory, on rank 0
