# The default model, with a GPU for each worker.
version: 1
device: cuda
mem-fraction-static: 0.8
