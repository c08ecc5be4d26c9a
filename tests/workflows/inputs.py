"""What several tests of workflows play with."""

from grpo_trainer.core.sequences import Cutting, sequences_of

HI = [{"role": "user", "content": "Hi"}]
OWN = {"name": "custom", "function": "episodes.own:troubled"}
ADD = ("add", {"a": 1, "b": [2, 3]})


def _tool(name, **types):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


TOOLS = [_tool("add", a="integer", b="array"), _tool("note", text="string")]


def result_of(call):
    return {"role": "tool", "tool_call_id": call.id, "content": f"Result of {call.function.name}"}


def trained_tokens(episode):
    """For each sequence, the tokens that the loss is on."""
    credit = [[1.0] * len(each.steps) for each in episode.rewarded]
    sequences = sequences_of(episode, credit, Cutting())
    return [each.completion_ids[each.loss_weights_C > 0].tolist() for each in sequences]
