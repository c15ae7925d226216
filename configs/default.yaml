# The default model, with the defaults written out. Any flag can go here, and the command line wins.
#   kvbaton serve --config configs/default.yaml
version: 1
prefill-workers: 1
decode-workers: 1
disaggregation-transfer-backend: ucx
chunked-prefill-size: 256
speculative-num-steps: auto
