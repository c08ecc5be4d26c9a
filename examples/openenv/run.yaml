# The model plays against an OpenEnv server. Start that first, in a virtual environment of its own:
#   make install-openenv && .venv-openenv/bin/python examples/openenv/server.py &
#   grpo run examples/openenv/run.yaml
# On a cluster, give the address of the server's Service.
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: openenv
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  environment:
    mix:
      - {name: openenv, url: "http://127.0.0.1:8000", options: {highest: 50}}
    maxTurns: 3
    think: false
    maxPromptTokens: 1024
  algorithm: {generations: 4}
  episodes: {groups: 2}
  training: {learningRate: 1.0e-4, lora: {rank: 8}, maxSteps: 4}
  rollout: {maxCompletionTokens: 8}
  benchmarks: [{name: environment, limit: 8}]
  checkpoints: {every: 100%}
  storage: {size: 5Gi}
