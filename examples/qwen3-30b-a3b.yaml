# A 30B mixture of experts learns maths with answers of 32,000 tokens, on 32 GPUs of 80 GiB and a pool of 8 more.
# Preflight's estimate says that it fits. It has not run on GPUs. docs/reference/sharding.md explains the layout.
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: qwen3-30b-a3b
spec:
  model:
    name: Qwen/Qwen3-30B-A3B
  dataset:
    name: open-r1/OpenR1-Math-220k
    promptColumn: problem
    maxPromptTokens: 768
    systemPrompt: Reason step by step, and put the final answer in \boxed{}.
  rewards:
    - name: accuracy
      column: answer
  algorithm: {generations: 16, maskTruncated: true}
  training:
    sharding: FSDP2
    nodesPerReplica: 2   # two copies of the model, each over 16 GPUs
    perDeviceBatchSize: 1
    gradientAccumulationSteps: 16
    maxSteps: 500
  rollout:
    engine: Pool
    maxCompletionTokens: 32000
    tensorParallel: 2
    overlap: true
    pool:
      replicas: 4
      gpus: 2
      gpuMemory: 80Gi
      resources:
        requests: {cpu: 16, memory: 192Gi}
  workers:
    nodes: 4
    gpus: 8
    terminationGracePeriodSeconds: 1800   # a save has about 400 GB
    resources:
      requests: {cpu: 64, memory: 512Gi}
  preflight: {gpuMemory: 80Gi}
  storage: {size: 2Ti, className: shared-fs}
  checkpoints: {every: 50, keep: 2}
