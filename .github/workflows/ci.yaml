# Tests every change. A tag such as v0.1.0 also publishes the images and the chart; docs/design/contributing.md lists
# the variables and secrets that this needs.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  REGISTRY: ${{ vars.REGISTRY }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11", cache: pip, cache-dependency-path: constraints.txt}
      - run: sudo apt-get update && sudo apt-get install -y g++ libnuma1
      # The cluster's tier needs root and cgroup v1, so on a hosted runner it says so and skips.
      - run: .ci/run
      - run: helm lint --strict charts/grpo-operator

  version:
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: The tag is the version, and there is a registry
        run: |
          version=$(make --silent version)
          [ "$GITHUB_REF_NAME" = "v$version" ] || { echo "::error::The version is $version. Tag v$version."; exit 1; }
          [ -n "$REGISTRY" ] || { echo "::error::Set the repository variable REGISTRY."; exit 1; }

  images:
    needs: [test, version]
    strategy:
      matrix:
        image: [operator, sandbox, trainer-cpu, trainer-gpu]
    # Building flash-attn takes more time, memory and disk than a hosted runner has.
    runs-on: ${{ matrix.image == 'trainer-gpu' && vars.LARGE_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 720
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: docker login --username "$USERNAME" --password-stdin "${REGISTRY%%/*}" <<<"$PASSWORD"
        env:
          USERNAME: ${{ vars.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
      - run: make images IMAGES="$IMAGE" BUILD_ARGS="--build-arg PIP_EXTRA_INDEX_URL"
        env:
          IMAGE: ${{ matrix.image }}
          PIP_EXTRA_INDEX_URL: ${{ matrix.image == 'trainer-cpu' && vars.TORCH_CPU_INDEX || '' }}

  chart:
    needs: images
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: helm registry login --username "$USERNAME" --password-stdin "${REGISTRY%%/*}" <<<"$PASSWORD"
        env:
          USERNAME: ${{ vars.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
      - run: make chart
      - run: helm push dist/grpo-operator-*.tgz "oci://$REGISTRY/charts"
