# GLM-4.7-Flash from a 4-bit GGUF file, on the CPU of a workstation with 32 GB. Both workers map one copy of the weights.
# The download and the packed copy each take about 19 GB of disk.
# Checked by `--dry-run` on a file of the same shapes; the published file was never run.
#   kvbaton serve --config configs/glm-4.7-flash-gguf.yaml
version: 1
model-path: unsloth/GLM-4.7-Flash-GGUF:Q4_K_M
served-model-name: glm-4.7-flash

context-length: 32768
max-total-tokens: 40960 # in each worker's pool
