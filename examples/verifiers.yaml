# A task set of the `verifiers` library, from a ConfigMap. It needs a CPU, and a Python that has the library.
#   make install-verifiers
#   GRPO_VERIFIERS_PYTHON=$PWD/.venv-verifiers/bin/python grpo run examples/verifiers.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: short-sums
data:
  short_sums.py: |
    import random
    import re

    import verifiers.v1 as vf


    class SumData(vf.TaskData):
        answer: str


    class SumTask(vf.Task[SumData]):
        @vf.reward
        async def right(self, trace):
            return float(re.findall(r"\d+", trace.last_reply)[-1:] == [self.data.answer])

        @vf.reward(weight=0.5)
        async def brief(self, trace):
            return float(len(trace.last_reply) <= 14)


    class ShortSums(vf.Taskset[SumTask, vf.TasksetConfig]):
        def load(self):
            pairs = [(a, b) for a in range(2, 20) for b in range(2, 20)]
            random.Random(0).shuffle(pairs)
            for a, b in pairs:
                data = SumData(prompt=f"What is {a} + {b}?", system_prompt="Be brief.", answer=str(a + b))
                yield SumTask(data, self.config.task)


    __all__ = ["ShortSums"]
---
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: short-sums
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  workflow:
    name: verifiers
    taskset: {id: short-sums, split: "[64:]", maxPromptTokens: 128}
    configMap: short-sums
    successReward: 1.5
  algorithm: {generations: 8}
  episodes: {groups: 2}
  training: {learningRate: 3.0e-4, scheduler: constant, lora: {rank: 8}, maxSteps: 8, gradientCheckpointing: false}
  rollout: {maxCompletionTokens: 16}
  checkpoints: {every: 100%}
  storage: {size: 5Gi}
  benchmarks:
    - {name: workflow, split: "[:64]"}
