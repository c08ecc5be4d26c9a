# An environment of your own, from a ConfigMap: the model guesses a number, and is told higher or lower.
#   grpo run examples/own-environment.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: guessing
data:
  guessing.py: |
    import random

    from grpo_trainer.environments import Transition


    class Guess:
        def __init__(self, highest=9):
            self.instruction = f"Guess my number, from 1 to {highest}."
            self.actions = [str(number) for number in range(1, highest + 1)]

        def reset(self, seed):
            self.secret = random.Random(seed).randint(1, len(self.actions))
            return "No guess yet."

        def step(self, action):
            if int(action) == self.secret:
                return Transition("Right.", reward=1, is_over=True, is_success=True)
            return Transition("Higher." if int(action) < self.secret else "Lower.")
---
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: guessing
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  environment:
    mix:
      - {name: custom, alias: guess, factory: "guessing:Guess", options: {highest: 4}, configMap: guessing}
    maxTurns: 3
    think: false
  algorithm: {generations: 4}
  episodes: {groups: 2}
  training: {learningRate: 1.0e-4, lora: {rank: 8}, maxSteps: 4}
  rollout: {maxCompletionTokens: 8}
  checkpoints: {every: 100%}
  storage: {size: 5Gi}
