# All of HotpotQA, with Q-RAG's encoder and schedule, on one GPU.
# The Jobs of answer_f1 take one more, for the reader.
apiVersion: grpo-operator.dev/v1alpha1
kind: RetrieverRun
metadata:
  name: hotpotqa
spec:
  model: {name: intfloat/multilingual-e5-large}
  dataset: {name: hotpotqa/hotpot_qa, config: distractor}
  feedback: {penalizeExtraPicks: true, stopWhenPaid: false}
  reader:
    model: Qwen/Qwen3-4B
    chatTemplateArgs: {enable_thinking: false}
    sidecar: {maxModelTokens: 4096}
  training: {maxSteps: 10000, warmupSteps: 1000}
  workers:
    gpus: 1
    resources:
      requests: {cpu: 4, memory: 48Gi}
  storage: {size: 200Gi}
  checkpoints: {every: 5%, keep: 1}
  benchmarks:
    - {name: fact_f1, split: validation}
    - {name: answer_f1, split: validation, limit: 1000}
