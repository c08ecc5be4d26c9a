# A workflow of your own, from a ConfigMap: one role drafts an answer, and another corrects it.
#   grpo run examples/own-workflow.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: editing
data:
  editing.py: |
    from openai import AsyncOpenAI


    async def ask(caller, messages):
        async with AsyncOpenAI(base_url=caller.base_url, api_key=caller.api_key) as client:
            completion = await client.chat.completions.create(model="policy", messages=messages)
        return completion.choices[0].message.content


    async def draft_and_edit(task):
        writer, editor = task.trajectory("writer"), task.trajectory("editor")
        draft = await ask(writer, task.messages)
        question = f"{task.row['prompt']} Someone answered: {draft}\nGive the right answer."
        final = await ask(editor, [{"role": "user", "content": question}])
        return {writer: await task.grade(draft), editor: await task.grade(final)}
---
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: editing
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  dataset: {path: data/sums.jsonl}
  rewards: [{name: accuracy}]
  workflow: {name: custom, function: "editing:draft_and_edit", configMap: editing}
  algorithm: {generations: 4}
  episodes: {groups: 2}
  training: {learningRate: 1.0e-4, lora: {rank: 8}, maxSteps: 4}
  rollout: {maxCompletionTokens: 16}
  checkpoints: {every: 100%}
  storage: {size: 5Gi}
  benchmarks:
    - {name: workflow, path: data/sums-held-out.jsonl, limit: 16}
