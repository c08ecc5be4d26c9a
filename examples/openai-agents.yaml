# An agent of the OpenAI Agents SDK. On a cluster, the workers' image needs the package.
#   pip install openai-agents && grpo run examples/openai-agents.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: sdk-agent
data:
  sdk_agent.py: |
    from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool


    @function_tool
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b


    agent = Agent(name="solver", instructions="Use the tool, then give the number.", tools=[add])


    async def solve(task):
        settings = RunConfig(model=OpenAIChatCompletionsModel("policy", task.client))
        result = await Runner.run(agent, task.messages, run_config=settings)
        return await task.grade(result.final_output)
---
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: sdk-agent
spec:
  model: {name: Qwen/Qwen2.5-0.5B-Instruct}
  dataset: {path: data/sums.jsonl, maxPromptTokens: 1024}
  rewards: [{name: accuracy}]
  workflow: {name: custom, function: "sdk_agent:solve", configMap: sdk-agent}
  algorithm: {generations: 4}
  episodes: {groups: 2}
  training: {learningRate: 1.0e-4, lora: {rank: 8}, maxSteps: 4}
  rollout: {maxCompletionTokens: 64}
  checkpoints: {every: 100%}
  storage: {size: 10Gi}
