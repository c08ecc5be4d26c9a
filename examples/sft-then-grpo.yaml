# A 135M model first imitates bare answers to sums, and GRPO goes on from its last export. It needs only a CPU.
#   grpo run examples/sft-then-grpo.yaml
#   kubectl apply -f examples/sft-then-grpo.yaml
apiVersion: grpo-operator.dev/v1alpha1
kind: SFTRun
metadata:
  name: sums-sft
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  dataset:
    path: data/sums.jsonl
    promptColumn: prompt
    completionColumn: solution
    systemPrompt: Be brief.
  sequences: {maxTokens: 128, packing: true}
  training:
    learningRate: 1.0e-4
    perDeviceBatchSize: 2
    maxSteps: 8
    gradientCheckpointing: false
  checkpoints:
    every: 100%
  storage:
    size: 10Gi
---
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: sums-grpo
spec:
  model:
    fromRun: {name: sums-sft}
  dataset:
    path: data/sums.jsonl
    systemPrompt: Be brief.
  rewards:
    - name: accuracy
  training:
    learningRate: 3.0e-4
    lora: {rank: 8}
    perDeviceBatchSize: 16
    maxSteps: 4
    gradientCheckpointing: false
  rollout:
    maxCompletionTokens: 8
  checkpoints:
    every: 100%
  storage:
    size: 5Gi
