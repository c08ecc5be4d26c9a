# The trainer for runs with no GPU. It has no vLLM, whose wheels need one.
ARG BASE_IMAGE=python:3.12-slim-bookworm
FROM ${BASE_IMAGE}

# Set this to PyTorch's index of CPU wheels, or the image gets the CUDA build and 4 GB that it cannot use.
ARG PIP_EXTRA_INDEX_URL
ENV PATH=/opt/venv/bin:${PATH} PYTHONUNBUFFERED=1
COPY pyproject.toml constraints.txt images/install-dependencies.sh /src/
RUN /src/install-dependencies.sh trainer
# For `grpo check-gpu --cpu`.
RUN pip install --no-cache-dir -c /src/constraints.txt pytest
COPY . /src
RUN pip install --no-cache-dir --no-deps /src

# Relative paths in a spec start here, so the examples find their data.
WORKDIR /src/examples
USER 65532:65532
