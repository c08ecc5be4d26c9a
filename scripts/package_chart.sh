#!/bin/bash
# package_chart.sh FOLDER [REGISTRY]: packs the chart into FOLDER. With a registry, it then needs no values.
set -euo pipefail
root=$(dirname "$(realpath "$0")")/..
draft=$(mktemp -d)
trap 'rm -rf "$draft"' EXIT

cp -r "$root/charts/grpo-operator" "$draft/chart"
cp "$root/LICENSE" "$draft/chart"
sed "s|^  registry: \"\"$|  registry: \"${2:-}\"|" "$root/charts/grpo-operator/values.yaml" >"$draft/chart/values.yaml"
helm package "$draft/chart" --destination "$1"
