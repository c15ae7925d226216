# One image for every role. From the repository's root:
#   docker build -f docker/Dockerfile -t kvbaton:cpu .
#   docker build -f docker/Dockerfile -t kvbaton:cu130 --build-arg TORCH_BUILD=cu130 .
# CUDA builds of torch bring their own runtime, so both start from the same base.
FROM python:3.12-slim-bookworm
ARG TORCH_BUILD=cpu

# Triton compiles its launchers with a C compiler; UCX reaches InfiniBand through the verbs providers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 gcc libc6-dev ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt \
    --extra-index-url "https://download.pytorch.org/whl/${TORCH_BUILD}" torch
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[otel]' && rm -rf /src

RUN useradd --uid 10001 --create-home kvbaton && install --directory --owner kvbaton /cache
USER 10001
ENV XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton
# GKE mounts the GPU's driver here, and expects the image to look for it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
VOLUME /cache
EXPOSE 30000
ENTRYPOINT ["kvbaton"]
CMD ["serve", "--host", "0.0.0.0"]
