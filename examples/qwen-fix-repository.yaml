# Qwen learns to fix a repository, on 8 GPUs and 1 more for benchmarks. It has not run on a GPU.
#
# Each episode works in a pod of its own, and hidden tests then judge its changes in a second pod.
# The 8 tasks in data/repairs.jsonl only show the form. docs/reference/tasks.md says how to give your own,
# with their images, as rows or as a folder of Harbor tasks.
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: qwen-fix-repository
spec:
  model: {name: Qwen/Qwen2.5-7B-Instruct, dtype: bfloat16}
  dataset:
    path: data/repairs.jsonl
    maxPromptTokens: 2048
    systemPrompt: >-
      You maintain a repository. Use the shell to read its code, make the change and try it.
      When you are done, say what you changed.
  tools:
    - name: shell
  toolUse: {maxTurns: 20, maxTokens: 12288, timeoutSeconds: 60}
  rewards:
    - name: end_state
  algorithm: {generations: 8}
  episodes: {groups: 8, timeoutSeconds: 1800}
  training: {learningRate: 1.0e-6, maxSteps: 40, sharding: ZeRO3}
  rollout: {engine: Sidecar, gpus: 2, maxCompletionTokens: 1024}
  workers:
    gpus: 6
    resources:
      requests: {cpu: 48, memory: 256Gi}
  sandbox:
    pods:
      image: python:3.12-slim   # for the rows that name none
      root: true                # only root can make the rows' workdir in that image's /
      max: 64
      warm: 16
  storage: {size: 500Gi}
  benchmarks:
    - {name: workflow, alias: held-out, path: data/repairs-held-out.jsonl, samples: 8}
