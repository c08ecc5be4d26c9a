# An agent of LangGraph. On a cluster, the workers' image needs the packages.
#   pip install langgraph langchain langchain-openai && grpo run examples/langgraph.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: graph-agent
data:
  graph_agent.py: |
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI


    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b


    async def solve(task):
        model = ChatOpenAI(model="policy", base_url=task.base_url, api_key=task.api_key, max_retries=0)
        graph = create_agent(model, [add], system_prompt="Use the tool, then give the number.")
        state = await graph.ainvoke({"messages": task.messages}, {"recursion_limit": 20})
        return await task.grade(state["messages"][-1].content)
---
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: graph-agent
spec:
  model: {name: Qwen/Qwen2.5-0.5B-Instruct}
  dataset: {path: data/sums.jsonl, maxPromptTokens: 1024}
  rewards: [{name: accuracy}]
  workflow: {name: custom, function: "graph_agent:solve", configMap: graph-agent}
  algorithm: {generations: 4}
  episodes: {groups: 2}
  training: {learningRate: 1.0e-4, lora: {rank: 8}, maxSteps: 4}
  rollout: {maxCompletionTokens: 64}
  checkpoints: {every: 100%}
  storage: {size: 10Gi}
