# Qwen learns Sokoban and FrozenLake together, on 4 GPUs and 1 more for benchmarks. It has not run on a GPU.
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: qwen-sokoban
spec:
  model: {name: Qwen/Qwen2.5-3B-Instruct}
  environment:
    mix:
      - {name: sokoban, weight: 3, lengthHint: 100}
      - {name: frozen_lake, weight: 1, lengthHint: 100}
    maxTurns: 5
    maxActionsPerTurn: 2
  algorithm: {generations: 16, epsilonHigh: 0.28}
  episodes:
    groups: 32
    updates: 4
    filter: {share: 0.25, by: RewardStd}
  training: {maxSteps: 800, sharding: ZeRO2}
  rollout: {gpus: 2, maxCompletionTokens: 400}
  workers: {gpus: 2}
  benchmarks:
    - {name: environment, limit: 256, samples: 4, temperature: 0.5}
