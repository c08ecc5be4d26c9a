# A small retriever learns two hops on a CPU: from a person to their employer, and on to its city.
apiVersion: grpo-operator.dev/v1alpha1
kind: RetrieverRun
metadata:
  name: employers
spec:
  model: {name: intfloat/e5-small-v2}
  dataset: {path: data/employers.jsonl}
  algorithm: {randomTransitions: 0}
  training:
    learningRate: 1.0e-4
    warmupSteps: 3
    maxSteps: 20
    perDeviceBatchSize: 32
    gradientAccumulationSteps: 1
    dropout: false
  storage: {size: 10Gi}
  checkpoints: {every: 100%}
  benchmarks: [{name: fact_f1, path: data/employers-held-out.jsonl}]
