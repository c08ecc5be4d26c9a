PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest
VERSION := $(shell sed -n 's/^VERSION = "\(.*\)"/\1/p' crds/grpo_api/__init__.py)

# For `make images`. BUILD_ARGS can set BASE_IMAGE and the other arguments of a Dockerfile.
IMAGES ?= operator trainer-gpu trainer-cpu sandbox
TAG ?= $(VERSION)
BUILDER ?= docker

.PHONY: install install-openenv install-reasoning-gym install-seaweedfs install-verifiers install-model
.PHONY: quickstart docs lint generate constraints
.PHONY: test test-slow test-cluster test-vllm test-gpu acceptance images chart version

install: .venv/installed

# Compiling every module takes minutes, so only those that are imported get compiled, and they must stay so.
unexport PYTHONDONTWRITEBYTECODE
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[dev]'
	$(BIN)/python -c 'import grpo_cli.main, grpo_operator.local.runner, grpo_sandbox.server, grpo_trainer.train'
	touch $@

.venv-vllm/installed: scripts/install_cpu_vllm.sh .venv/installed
	scripts/install_cpu_vllm.sh
	touch $@

# The pins of `verifiers` clash with ours, so its task sets get an environment of their own.
install-verifiers: .venv-verifiers/installed

.venv-verifiers/installed: images/verifiers-requirements.txt | .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-verifiers
	$(BIN)/uv pip install --quiet --python .venv-verifiers/bin/python -r $<
	touch $@

install-reasoning-gym: .venv/reasoning-gym-installed

# Apart from `install`, since one of its dependencies needs a C compiler and Python's headers.
.venv/reasoning-gym-installed: .venv/installed
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[reasoning-gym]'
	touch $@

install-openenv: .venv-openenv/installed

# OpenEnv's server needs an older MCP SDK than ours. Its other dependencies, Gradio above all, serve no test.
.venv-openenv/installed: | .venv/installed
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-openenv
	$(BIN)/uv pip install --quiet --python .venv-openenv fastapi==0.170.7 fastmcp==3.4.18 uvicorn websockets
	$(BIN)/uv pip install --quiet --python .venv-openenv --no-deps openenv==0.10.0
	touch $@

# Kubeflow's models of JobSet's API, from which the cluster's tests make a CRD.
.venv/jobset-api-installed: | .venv/installed
	$(BIN)/pip install --quiet --no-compile --no-deps kubeflow-trainer-api==2.3.0
	touch $@

install-seaweedfs: .venv-seaweedfs/bin/weed

# The S3 server of the tests of object storage, which skip without it.
.venv-seaweedfs/bin/weed:
	@if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(CURDIR)/.venv-seaweedfs --override-channels \
			--channel conda-forge seaweedfs=4.18; \
	else echo "There is no micromamba to get SeaweedFS with, so the tests of object storage will skip."; fi

install-model: .venv-model/config.json

# The tutorials' model. Their tests serve it from a stand-in for the Hub.
.venv-model/config.json: | .venv/installed
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/hf download --quiet --local-dir .venv-model \
		HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include '*.txt' --include model.safetensors --exclude '*/*'

quickstart: install
	$(BIN)/grpo run examples/quickstart.yaml --dir runs/quickstart

test: install
	$(PYTEST) --numprocesses 2 --dist loadgroup -m 'not (slow or cluster or vllm or gpu or acceptance)'

test-slow: install install-verifiers install-openenv install-reasoning-gym install-seaweedfs
	$(PYTEST) --numprocesses 2 --dist loadgroup -m 'slow and not acceptance'

test-vllm: .venv-vllm/installed
	$(PYTEST) -m 'vllm and not cluster and not acceptance'

test-cluster: .venv-vllm/installed .venv/jobset-api-installed
	tests/cluster/bin/with-cluster.sh $(PYTEST) -m 'cluster and not acceptance'

# FLASH_ATTN=1 also builds flash-attn. DEVICE=cpu runs the same tests with the CPU standing in.
test-gpu:
ifeq ($(DEVICE),cpu)
	$(MAKE) .venv-vllm/installed
	GRPO_TEST_DEVICE=cpu $(PYTEST) -m gpu tests/gpu
else ifeq ($(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),)
	@echo "nvidia-smi finds no GPU, so the GPU tests are skipped. DEVICE=cpu runs them on the CPU."
else
	$(MAKE) install
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev,gpu]' wheel==0.48.0
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and \
		f"torch {torch.__version__} cannot use the GPU. It needs its CUDA build, and a driver for CUDA 13.")'
	$(if $(FLASH_ATTN),PATH="$(CURDIR)/$(BIN):$$PATH" FLASH_ATTENTION_FORCE_BUILD=TRUE \
		$(BIN)/pip install --no-build-isolation -c constraints.txt flash-attn)
	$(PYTEST) -m gpu tests/gpu
endif

acceptance: .venv/jobset-api-installed .venv-vllm/installed install-model install-verifiers install-openenv install-reasoning-gym install-seaweedfs
	PYTHON=$(PYTHON) scripts/check_package.sh
	$(PYTEST) -m 'acceptance and not cluster'
	GRPO_TEST_UPGRADE=1 tests/cluster/bin/with-cluster.sh $(PYTEST) -m 'acceptance and cluster'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_api.py --check

# The manual as a site, in site/. A link that leads nowhere is an error.
docs: install
	$(BIN)/mkdocs build --strict

# Twice, since the CRD holds the options that the first pass reads from TRL.
generate: install
	$(BIN)/python scripts/generate_api.py
	$(BIN)/python scripts/generate_api.py

# Resolves every extra together, so it also shows that the GPU image's pins fit. Add UPGRADE=--upgrade to move them.
constraints:
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 $(UPGRADE) \
		--quiet --no-annotate --custom-compile-command 'make constraints' --output-file constraints.txt
	echo 'verifiers>=0.4,<0.5' | $(BIN)/uv pip compile - --universal --python-version 3.11 $(UPGRADE) --quiet \
		--no-config --no-annotate --custom-compile-command 'make constraints' \
		--output-file images/verifiers-requirements.txt

images:
	@test -n "$(REGISTRY)" || { echo "Set REGISTRY, as in: make images REGISTRY=registry.example.com/team"; exit 2; }
	set -e; for image in $(IMAGES); do \
		$(BUILDER) build $(BUILD_ARGS) -f images/$$image.Dockerfile -t $(REGISTRY)/grpo-$$image:$(TAG) .; \
		$(BUILDER) push $(REGISTRY)/grpo-$$image:$(TAG); \
	done

chart:
	scripts/package_chart.sh dist $(REGISTRY)

version:
	@echo $(VERSION)
