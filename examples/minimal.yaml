apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: minimal
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  dataset:
    path: data/sums.jsonl  # beside this file, and in the trainer images
  rewards:
    - name: accuracy
  training:
    maxSteps: 20
  rollout:
    maxCompletionTokens: 32
