# A model as the judge: it scores each explanation by a rubric, and is shown the right answer.
#   JUDGE_API_KEY=... grpo run examples/judge.yaml
#   kubectl create secret generic judge --from-literal JUDGE_API_KEY=...
#   kubectl apply -f examples/judge.yaml
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: judge
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  dataset:
    path: data/sums.jsonl  # beside this file, and in the trainer images
    systemPrompt: Explain your answer to a child, in one or two sentences.
  rewards:
    - name: judge
      url: http://judge.tools:8000/v1  # put your endpoint here
      model: Qwen/Qwen3-32B
      secretName: judge
      column: solution
      rubric: |
        Give 0 if the final answer differs from the reference answer.
        Otherwise give 5, and up to 5 more for an explanation that is short and that a child can follow.
  training:
    maxSteps: 20
  rollout:
    maxCompletionTokens: 64
