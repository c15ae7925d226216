# GLM-5.3-Flash in FP8 on one host of 8 GPUs with 141 GB each. Checked by `kvbaton worker --dry-run`; never run on GPUs.
#   kvbaton serve --config configs/glm-5.3-flash-4p4d.yaml
version: 1
model-path: zai-org/GLM-5.3-Flash
prefill-workers: 1
decode-workers: 1

device: cuda
tp-size: 4 # each rank holds only its own heads' recurrent state
device-memory: 141 # for --dry-run only
mem-fraction-static: 0.85 # the rest is for activations, index scores and CUDA graphs
kv-cache-dtype: fp8_e4m3
chunked-prefill-size: 4096
max-running-requests: 128
hicache-size: 64 # pinned host memory
