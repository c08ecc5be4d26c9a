# The operator. Any base with Python 3.11 or later and its venv module will do.
ARG BASE_IMAGE=python:3.12-slim-bookworm
FROM ${BASE_IMAGE}

ENV PATH=/opt/venv/bin:${PATH} PYTHONUNBUFFERED=1
COPY pyproject.toml constraints.txt images/install-dependencies.sh /src/
RUN /src/install-dependencies.sh operator
COPY . /src
RUN pip install --no-cache-dir --no-deps /src

USER 65532:65532
ENTRYPOINT ["python", "-m", "grpo_operator"]
