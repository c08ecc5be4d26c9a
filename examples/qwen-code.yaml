# A 7B model learns to pass unit tests, on two nodes of 8 GPUs: 6 train and 2 generate.
# The batch is 2 x 6 x 8 x 16 = 1,536 completions, 16 for each of 96 problems.
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: qwen-code
spec:
  model:
    name: Qwen/Qwen2.5-7B-Instruct
    dtype: bfloat16
  dataset:
    name: open-r1/verifiable-coding-problems-python_decontaminated-tested
    promptColumn: problem
    maxPromptTokens: 1024
    systemPrompt: >-
      Reason inside <think> and </think>. Then give the program in one code block, inside <answer> and </answer>.
  rewards:
    - name: binary_code
    - name: code_format
      weight: 0.1
  algorithm: {generations: 16, iterations: 4, beta: 0, loss: dr_grpo}
  training:
    learningRate: 1.0e-6
    perDeviceBatchSize: 8
    gradientAccumulationSteps: 16
    epochs: 1
    sharding: ZeRO3
  rollout: {engine: Sidecar, gpus: 2, temperature: 0.7, maxCompletionTokens: 4096}
  workers:
    nodes: 2
    gpus: 6
    resources:
      requests: {cpu: 48, memory: 256Gi}
  sandbox: {replicas: 4, workers: 8}
  storage: {size: 500Gi, className: shared-fs}
  checkpoints: {every: 5%, keep: 1}
  hub: {repo: my-org/qwen-code, revision: v05.30, secretName: hf, publish: BestAndLast}   # 2 of 20 models, 15 GB each
  benchmarks: [{name: lcb_v4}, {name: math_500}]
