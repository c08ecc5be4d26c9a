# Teaches a 135M model to answer sums, briefly and rightly. It needs a CPU and no account.
#   grpo run examples/quickstart.yaml
#   kubectl apply -f examples/quickstart.yaml
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: quickstart
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  dataset:
    path: data/sums.jsonl  # beside this file, and in the trainer images
    systemPrompt: Be brief.
  rewards:
    - name: accuracy
    - name: format
      pattern: '\d+ \+ \d+ = \d+\.?'
  algorithm:
    generations: 8
  training:
    learningRate: 3.0e-4
    scheduler: constant
    lora: {rank: 8}
    perDeviceBatchSize: 16
    maxSteps: 8
    gradientCheckpointing: false
  rollout:
    maxCompletionTokens: 16
  checkpoints:
    every: 100%
  benchmarks:
    - name: custom
      alias: held-out
      path: data/sums-held-out.jsonl  # training sees none of these sums, in either order
      reward: {name: accuracy}
  workers:
    resources:
      requests: {cpu: 1, memory: 3Gi}
  storage:
    size: 5Gi
