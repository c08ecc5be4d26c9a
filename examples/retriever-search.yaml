# An agent searches a staff directory with a trained retriever, which finds both facts of a question in one call.
# Set RETRIEVER to an export of examples/retriever.yaml: its folder, or its repository on the Hub.
apiVersion: v1
kind: ConfigMap
metadata:
  name: directory
data:
  directory.py: |
    import os
    from functools import cache
    from threading import Lock

    from grpo_trainer.retriever.model import Retriever

    STAFF = {"Ada": "Ember", "Bruno": "Harbor", "Chiara": "Acorn", "Farid": "Cinder", "Greta": "Dovetail"}
    FIRMS = {"Ember": "Riga", "Harbor": "Seville", "Acorn": "Perth", "Cinder": "Tunis", "Dovetail": "Osaka"}
    PASSAGES = [
        *(f"{person} works at {firm}." for person, firm in STAFF.items()),
        *(f"{firm} is based in {city}." for firm, city in FIRMS.items()),
    ]
    LOCK = Lock()  # episodes call from many threads, and a Retriever is for one


    @cache
    def retriever() -> Retriever:
        return Retriever.load(os.environ["RETRIEVER"])


    def search(question: str) -> str:
        """Finds the facts that answer a question about the staff.

        Args:
            question: The whole question.
        """
        with LOCK:
            return "\n".join(pick.passage for pick in retriever().retrieve(question, PASSAGES))
---
apiVersion: grpo-operator.dev/v1alpha1
kind: GRPORun
metadata:
  name: directory
spec:
  model: {name: Qwen/Qwen2.5-1.5B-Instruct}
  dataset: {path: data/directory.jsonl}
  tools: [{name: custom, function: "directory:search", configMap: directory}]
  toolUse: {maxTurns: 3, maxTokens: 1024, timeoutSeconds: 120}  # the first call loads the retriever
  rewards: [{name: accuracy}]
  episodes: {groups: 4}
  training: {learningRate: 1.0e-5, lora: {rank: 8}, maxSteps: 20}
  rollout: {maxCompletionTokens: 128}
  workers:
    gpus: 1
    env: [{name: RETRIEVER, value: my-org/employers}]
  storage: {size: 30Gi}
