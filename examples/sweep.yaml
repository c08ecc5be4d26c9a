# Three learning rates and two losses for the quickstart. Runs that fall clearly behind are suspended.
#   grpo run examples/sweep.yaml
#   kubectl apply -f examples/sweep.yaml && kubectl get sweep --watch
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPOSweep
metadata:
  name: rates
spec:
  grid:
    - {field: algorithm.loss, values: [dapo, dr_grpo]}
    - {field: training.learningRate, values: [3.0e-4, 1.0e-4, 1.0e-5]}
  maxConcurrent: 2
  halving: {firstStep: 4}
  template:
    spec:
      model:
        name: HuggingFaceTB/SmolLM2-135M-Instruct
      dataset:
        path: data/sums.jsonl
        systemPrompt: Be brief.
      rewards:
        - name: accuracy
        - name: format
          pattern: '\d+ \+ \d+ = \d+\.?'
      training:
        scheduler: constant
        lora: {rank: 8}
        perDeviceBatchSize: 16
        maxSteps: 16
        gradientCheckpointing: false
      rollout:
        maxCompletionTokens: 16
      checkpoints:
        every: 4
      benchmarks:
        - name: custom
          alias: held-out
          path: data/sums-held-out.jsonl
          reward: {name: accuracy}
      workers:
        resources:
          requests: {cpu: 1, memory: 3Gi}
      storage:
        size: 10Gi
