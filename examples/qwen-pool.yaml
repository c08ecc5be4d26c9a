# A 7B model learns maths on one node, while vLLM servers on spot machines sample ahead of it.
# docs/reference/sampling.md explains it. It has not run on GPUs.
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: qwen-pool
spec:
  model:
    name: Qwen/Qwen2.5-7B-Instruct
  dataset:
    name: open-r1/OpenR1-Math-220k
    promptColumn: problem
    maxPromptTokens: 512
    systemPrompt: Reason step by step, and put the final answer in \boxed{}.
  rewards:
    - name: accuracy
      column: answer
  algorithm: {generations: 16, maskTruncated: true}
  training: {sharding: ZeRO3, perDeviceBatchSize: 4, gradientAccumulationSteps: 16, maxSteps: 500}
  rollout:
    engine: Pool
    maxCompletionTokens: 8192
    overlap: true
    maxStaleness: 4
    pool:
      replicas: 12
      gpus: 1
      gpuMemory: 48Gi
      resources:
        requests: {cpu: 4, memory: 32Gi}
      # These are GKE's names. Use those of your own spot machines.
      nodeSelector: {cloud.google.com/gke-spot: "true"}
      tolerations:
        - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
  workers:
    gpus: 8
    resources:
      requests: {cpu: 64, memory: 256Gi}
  storage: {size: 500Gi}
  checkpoints: {every: 50}
