# The trainer and its vLLM sidecar. The base has the CUDA of the pinned torch, with its compiler: flash-attn
# is built here, and vLLM and DeepSpeed compile kernels when they start.
ARG BASE_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM ${BASE_IMAGE}

# libibverbs and its providers let NCCL use InfiniBand and RoCE. Without them it falls back to TCP in silence.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates g++ ibverbs-providers libibverbs1 libnuma1 librdmacm1 python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:${PATH} PYTHONUNBUFFERED=1
COPY pyproject.toml constraints.txt images/install-dependencies.sh /src/
RUN /src/install-dependencies.sh gpu

# The build takes hours for all four architectures, and each job needs about 9 GB of memory.
# Its setup.py imports wheel.bdist_wheel, which wheel is going to remove.
# FLASH_ATTN=0 leaves it out, and the trainers then use PyTorch's SDPA.
ARG FLASH_ATTN=1
ARG FLASH_ATTN_CUDA_ARCHS="80;90;100;120"
ARG MAX_JOBS=4
RUN if [ "${FLASH_ATTN}" != 0 ]; then \
        pip install --no-cache-dir -c /src/constraints.txt wheel==0.48.0 \
        && FLASH_ATTENTION_FORCE_BUILD=TRUE \
            pip install --no-cache-dir --no-build-isolation -c /src/constraints.txt flash-attn; \
    fi

# FlashInfer would otherwise download and compile its kernels in each pod, which takes minutes and needs a way
# out of the cluster. Its own commands pick the wheels that match its version and torch's CUDA.
# FLASHINFER_JIT_CACHE_ARGS="--mode minimal --sm sm90a" keeps only the kernels of H100.
# FLASHINFER_KERNELS=0 leaves them out, for a builder that cannot reach FlashInfer's index.
ARG FLASHINFER_KERNELS=1
ARG FLASHINFER_JIT_CACHE_ARGS=""
RUN if [ "${FLASHINFER_KERNELS}" != 0 ]; then \
        export PIP_NO_CACHE_DIR=1 \
        && flashinfer install-cubin-wheel \
        && flashinfer install-jit-cache-wheel ${FLASHINFER_JIT_CACHE_ARGS}; \
    fi

# For `grpo check-gpu`.
RUN pip install --no-cache-dir -c /src/constraints.txt pytest
COPY . /src
RUN pip install --no-cache-dir --no-deps /src

# Otherwise NCCL logs none of its warnings. Set here, it yields to a run's `env` and `envFrom`.
ENV NCCL_DEBUG=WARN

# Relative paths in a spec start here, so the examples find their data.
WORKDIR /src/examples
USER 65532:65532
