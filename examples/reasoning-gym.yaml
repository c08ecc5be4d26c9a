# Two tasks of Reasoning Gym. The run gets a sandbox router, which makes the puzzles and grades the answers.
#   make install-reasoning-gym && grpo run examples/reasoning-gym.yaml
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: reasoning-gym
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  environment:
    mix:
      - {name: reasoning_gym, id: chain_sum, weight: 3, options: {max_terms: 2, min_digits: 1, max_digits: 2}}
      - {name: reasoning_gym, id: countdown, options: {min_numbers: 3, max_numbers: 3, min_target: 10, max_target: 99}}
    think: false
    maxPromptTokens: 512
  algorithm: {generations: 4}
  episodes: {groups: 4}
  training: {learningRate: 1.0e-4, lora: {rank: 8}, maxSteps: 4}
  rollout: {maxCompletionTokens: 16}
  benchmarks: [{name: environment, limit: 16}]
  sandbox: {replicas: 1, workers: 1}
  checkpoints: {every: 100%}
  storage: {size: 5Gi}
