# The shape of a large run, small enough for CPUs: two pods, ZeRO-3, and a vLLM sidecar in each.
# It needs a CPU build of vLLM; docs/design/testing.md has the command.
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: gsm8k
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  dataset:
    name: openai/gsm8k
    config: main
    promptColumn: question
    maxPromptTokens: 80
  rewards:
    - name: accuracy
      column: answer
    # So small a model is rarely right, and a group with equal rewards teaches nothing.
    - name: repetition_penalty
  algorithm: {generations: 4}
  training: {learningRate: 1.0e-5, perDeviceBatchSize: 4, maxSteps: 4, sharding: ZeRO3, gradientCheckpointing: false}
  rollout: {engine: Sidecar, maxCompletionTokens: 64, temperature: 0.7}
  workers: {nodes: 2}
  checkpoints: {every: 100%}
