apiVersion: v2
name: grpo-operator
description: Reinforcement learning for language models on Kubernetes
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars, backoffLimitPerIndex and podReplacementPolicy are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
