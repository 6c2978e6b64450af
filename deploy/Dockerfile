# The image for the Helm chart and the Kubernetes manifests. Build it from the root of a clone:
#   docker build -f deploy/Dockerfile -t kvrelay:0.1.0 .
# For CPUs only, add: --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu --build-arg EXTRAS=otel
FROM python:3.11-slim-bookworm

# g++ compiles the CPU kernels and Triton's launchers at the first start. KubeRay's probes use wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ ibverbs-providers libcurl4 libibverbs1 libnuma1 wget \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH_INDEX=
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch==2.13.0

ARG EXTRAS=cuda,nixl,mooncake-cuda,otel
COPY . /tmp/kvrelay
RUN pip install --no-cache-dir "/tmp/kvrelay[$EXTRAS]" && rm -rf /tmp/kvrelay

# GKE mounts the NVIDIA driver in the first folder. The second has torch's CUDA runtime, for Mooncake.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/lib/python3.11/site-packages/nvidia/cu13/lib

RUN useradd --uid 10001 --create-home kvrelay && install -d -o kvrelay /models
USER 10001
ENV HF_HOME=/models
CMD ["kvrelay", "--help"]
