"""However new weights cut a completion into stretches, it comes out as if nothing had interrupted it."""

from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.core.rollout import Request
from grpo_trainer.sampling.continuation import Completion

PIECES, END = ["a", "b", "ab", "<", "/>", "."], 5
PROMPT = [0, 3]


def text(ids):
    return "".join(PIECES[each] for each in ids)


def as_vllm(request, script, budget):
    """It reads on in the script, and looks for stop strings only in what this request has made."""
    ids, reason = [], None
    for token in script[len(request.prompt_ids) - len(PROMPT) :][:budget]:
        ids.append(token)
        if token == END or any(stop in text(ids) for stop in request.stop):
            reason = "stop"
        elif len(ids) == request.max_tokens:
            reason = "length"
        if reason:
            break
    found = {"token_logprobs": [-token for token in ids], "top_logprobs": [{"x": -1.0 - t} for t in ids]}
    return {"token_ids": ids, "logprobs": found if ids else None, "finish_reason": reason or "abort"}


@given(
    script=st.lists(st.sampled_from([0, 1, 2, 3, 4] * 4 + [END]), min_size=12, max_size=12),
    budgets=st.lists(st.integers(0, 4), max_size=8),
    limit=st.integers(1, 12),
    stop=st.sampled_from([(), ("</>",), ("aba", "b<"), ("a",)]),
)
def test_interrupted_completion_is_the_uninterrupted_one_with_each_tokens_version(
    script, budgets, limit, stop
):
    request = Request(PROMPT, 3, 9, limit, stop, with_entropy=True)
    whole = Completion(request, 99, [END], text).add(as_vllm(request, script, 99), 0)
    completion, versions = Completion(request, 99, [END], text), []
    for version, budget in enumerate([*budgets, 99]):
        choice = as_vllm(completion.rest, script, budget)
        versions += [version] * len(choice["token_ids"])
        if found := completion.add(choice, version):
            break
    for name in ("prompt_ids", "completion_ids", "logprobs", "is_cut", "entropy", "group"):
        assert getattr(found, name) == getattr(whole, name)
    changes = {0: found.policy_version, **dict(found.later_versions)}
    count = len(found.completion_ids)
    assert [changes[max(at for at in changes if at <= token)] for token in range(count)] == versions[:count]
