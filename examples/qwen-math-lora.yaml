# A 1.5B model learns competition maths with LoRA, on one GPU that it shares with vLLM.
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: qwen-math-lora
spec:
  model:
    name: Qwen/Qwen2.5-1.5B-Instruct
  dataset:
    name: open-r1/OpenR1-Math-220k
    promptColumn: problem
    maxPromptTokens: 512
    systemPrompt: Reason step by step, and put the final answer in \boxed{}.
  rewards:
    - name: accuracy
      column: answer
  algorithm: {generations: 8, maskTruncated: true}
  training:
    learningRate: 1.0e-5
    lora: {rank: 16}
    perDeviceBatchSize: 8
    gradientAccumulationSteps: 16
    maxSteps: 500
  rollout: {engine: Colocated, maxCompletionTokens: 2048}
  workers:
    gpus: 1
    resources:
      requests: {cpu: 8, memory: 32Gi}
  checkpoints: {every: 50}
