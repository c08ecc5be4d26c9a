# Trains a 135M model on sums and on a game at once, three prompts to one. It needs a CPU and no account.
# The sums improve in these few steps. The game needs a larger model, as each source's reward shows.
#   grpo run examples/mixture.yaml
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: mixture
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  mixture:
    - name: sums
      weight: 3
      dataset: {path: data/sums.jsonl, systemPrompt: Be brief.}
      rewards:
        - {name: accuracy}
        - {name: format, pattern: '\d+ \+ \d+ = \d+\.?'}
    - name: lake
      weight: 1
      maxCompletionTokens: 8
      environment:
        mix: [{name: frozen_lake, size: 2}]
        maxTurns: 2
        think: false
  algorithm: {generations: 4}
  episodes: {groups: 4}  # a source plays episodes, so this sizes the batch
  training: {learningRate: 3.0e-4, scheduler: constant, lora: {rank: 8}, maxSteps: 4}
  rollout: {maxCompletionTokens: 16}
  checkpoints: {every: 100%}
  benchmarks:
    - name: custom
      alias: held-out
      source: sums  # for its system prompt and its token limit
      path: data/sums-held-out.jsonl
      reward: {name: accuracy}
  storage: {size: 5Gi}
