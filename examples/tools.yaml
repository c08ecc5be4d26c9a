# A 135M model learns to multiply with Python. It needs only a CPU.
#   grpo run examples/tools.yaml
#   kubectl apply -f examples/tools.yaml
#
# The model has never seen a tool. It first imitates 128 right answers, a third of which come from a call.
apiVersion: grpo-operator.dev/v1alpha1
kind: SFTRun
metadata:
  name: products-sft
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    # Its own template has no tools. This one goes into the export, and so serves the next run too.
    chatTemplate: |-
      {%- if tools %}<|im_start|>system
      Tools: {{ tools | map(attribute="function.name") | join(", ") }}<|im_end|>
      {% endif %}
      {%- for message in messages %}<|im_start|>{{ message.role }}
      {{ message.content }}
      {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
      <|im_end|>
      {% endfor %}
      {%- if add_generation_prompt %}<|im_start|>assistant
      {% endif %}
  dataset:
    path: data/products-worked.jsonl
  sequences: {maxTokens: 128}
  training:
    learningRate: 3.0e-4
    perDeviceBatchSize: 4
    maxSteps: 32
    gradientCheckpointing: false
  checkpoints:
    every: 100%
  storage:
    size: 10Gi
---
# Only right answers are rewarded, so the model finds out which of the two ways gives them.
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: products
spec:
  model:
    fromRun: {name: products-sft}
  dataset:
    path: data/products.jsonl
    maxPromptTokens: 64
  tools:
    - name: python
  toolUse: {maxTurns: 2, maxTokens: 128, maxOutputCharacters: 100}
  rewards:
    - name: accuracy
  algorithm:
    generations: 8
  episodes:
    groups: 2
  training:
    learningRate: 2.0e-4
    scheduler: constant
    lora: {rank: 8}
    maxSteps: 8
    gradientCheckpointing: false
  rollout:
    maxCompletionTokens: 48
  checkpoints:
    every: 100%
  benchmarks:
    - name: workflow
      alias: held-out
      path: data/products-held-out.jsonl  # neither run sees these
  sandbox: {replicas: 1, workers: 1}
  storage:
    size: 5Gi
