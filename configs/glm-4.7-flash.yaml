# GLM-4.7-Flash in bfloat16 on one host, with a GPU of 80 GB for each worker. For one GPU, add prefill-workers: 0.
# Checked by `kvbaton worker --dry-run`; never run on GPUs.
#   kvbaton serve --config configs/glm-4.7-flash.yaml
version: 1
model-path: zai-org/GLM-4.7-Flash

device: cuda
device-memory: 80 # for --dry-run only
mem-fraction-static: 0.9 # the rest is for activations and CUDA graphs
kv-cache-dtype: fp8_e4m3
page-size: 64
chunked-prefill-size: 4096
