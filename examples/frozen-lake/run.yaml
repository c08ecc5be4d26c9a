# A model of 0.1M parameters learns to cross FrozenLake, once for each of 3 seeds. It needs only a CPU.
#   python examples/frozen-lake/prepare.py && grpo run examples/frozen-lake/run.yaml --dir runs/lake
apiVersion: grpo-operator.dev/v1alpha1
kind: SFTRun
metadata:
  name: lake-start
spec:
  model: {name: start/model}
  dataset: {path: start/moves.jsonl}
  sequences: {maxTokens: 64}
  training: {learningRate: 3.0e-3, perDeviceBatchSize: 32, gradientCheckpointing: false}
  checkpoints: {every: 100%}
---
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPOSweep
metadata:
  name: lake
spec:
  grid:
    - {field: training.seed, values: [1, 2, 3]}
  template:
    spec:
      model:
        fromRun: {name: lake-start}
      environment:
        mix:
          - {name: frozen_lake, holeChance: 0.2, maxActions: 8}
        maxTurns: 8
        think: false
        contextTurns: 1
        maxPromptTokens: 64
        systemPrompt: ""
      algorithm: {generations: 8}
      episodes: {groups: 16, updates: 2, keepTraces: 2}
      training: {learningRate: 2.0e-3, maxSteps: 200, gradientCheckpointing: false}
      rollout: {maxCompletionTokens: 3}
      update: {maxTokens: 2048}
      checkpoints: {every: 100%}
      benchmarks:
        - {name: environment, limit: 512, temperature: 1, topP: 1}
