# A 7B model imitates worked solutions of contest problems, on 8 GPUs.
apiVersion: grpo-operator.dev/v1alpha1
kind: SFTRun
metadata:
  name: qwen-sft
spec:
  model:
    name: Qwen/Qwen2.5-7B-Instruct
  dataset:
    name: open-r1/codeforces-cots
    config: solutions_py_decontaminated
  sequences: {maxTokens: 16384, packing: true}
  trainerArgs: {use_liger_kernel: true}
  training:
    learningRate: 2.0e-5
    scheduler: cosine
    warmupRatio: 0.05
    perDeviceBatchSize: 1
    gradientAccumulationSteps: 4
    epochs: 3
    sharding: ZeRO3
  workers:
    gpus: 8
    resources:
      requests: {cpu: 32, memory: 256Gi}
  storage:
    size: 500Gi
    accessMode: ReadWriteMany  # so that a run on several nodes can start from it
  checkpoints: {every: 25%}
  benchmarks: [{name: lcb_v4}]
