"""Models and policies that can play, and manifests for them."""

import contextlib
from types import SimpleNamespace

from grpo_api.environments import Environment
from grpo_api.episodes import Episodes
from grpo_trainer.core import sequences
from grpo_trainer.core.advantages import credit
from grpo_trainer.core.filters import are_trained_on
from grpo_trainer.core.rollout import Rollout
from grpo_trainer.environments.playing import puzzle_job
from grpo_trainer.episodes import traces
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.pool import Order, Pool
from grpo_trainer.sampling.local import LocalSampler
from grpo_trainer.storage import trace_files
from support.runs import merged, rows_file, tiny_manifest
from support.tiny_model import write_tiny_model

# Each is a token, several times over, so that a random model often writes a whole answer.
_ANSWERS = [
    *(f"{move}</answer>" for move in ("Up", "Down", "Left", "Right", "1", "2")),
    *(f"<answer>{answer}</answer>" for answer in ("1+2", "1+2", "1", "2")),
]
LAKE = {"mix": [{"name": "frozen_lake", "size": 2, "instruction": "Go."}], "maxTurns": 3, "think": False}
COUNTDOWN = [{"nums": [1, 2], "target": 3, "id": number} for number in range(8)]


def write_player(folder, **shape):
    phrases = dict.fromkeys(" " * n + a for n in range(20) for a in _ANSWERS)
    return write_tiny_model(folder, list(phrases), **shape)


def lake_manifest(model_dir, **spec):
    least = {
        "dataset": None,
        "rewards": None,
        "environment": LAKE | {"maxPromptTokens": 1024},
        "episodes": {"groups": 2},
        "rollout": {"maxCompletionTokens": 3},
    }
    return merged(tiny_manifest(model_dir, **least), {"spec": spec})


def workflow_manifest(model_dir, workflow, **spec):
    least = {"workflow": workflow, "dataset": {"maxPromptTokens": 512}, "episodes": {"groups": 2}}
    return merged(tiny_manifest(model_dir, **least), {"spec": spec})


def solver_judge_manifest(model_dir, folder, **spec):
    own = {
        "dataset": {"path": rows_file(folder, COUNTDOWN, "countdown.jsonl")},
        "rollout": {"maxCompletionTokens": 3},
    }
    return merged(
        workflow_manifest(model_dir, {"name": "solver_judge"}, **own), {"spec": {"rewards": None} | spec}
    )


def batches_of(run_dir):
    return {step: list(traces.read_episodes(file)) for step, file in trace_files.by_step(run_dir).items()}


def sequences_of(batch, spec):
    """What a batch of episodes gives to train on, in plain lists."""
    judged = zip(
        batch, credit(batch, spec.episodes.advantages), are_trained_on(batch, spec.episodes), strict=True
    )
    return [
        SimpleNamespace(
            group=episode.group,
            prompt_ids=each.prompt_ids.tolist(),
            completion_ids=each.completion_ids.tolist(),
            loss_mask=each.loss_weights_C.tolist(),
            advantages=(each.advantages * each.loss_weights_C).tolist(),
            logprobs=each.sampled_logprobs_C.tolist(),
        )
        for episode, advantages, is_trained in judged
        if is_trained
        for each in sequences.sequences_of(episode, advantages, sequences.Cutting.of(spec))
    ]


class Script:
    """A policy that answers each prompt with `reply(prompt)`, and then ends its turn."""

    def __init__(self, tokenizer, reply):
        self._tokenizer, self._reply, self._open, self.prompts = tokenizer, reply, {}, []

    def add(self, key, request):
        self._open[key] = request

    def abort(self, key):
        self._open.pop(key, None)

    def step(self):
        for key in list(self._open):
            request = self._open.pop(key)
            self.prompts.append(self._tokenizer.decode(request.prompt_ids))
            ids = [*self._tokenizer.encode(self._reply(self.prompts[-1])), self._tokenizer.eos_token_id]
            kept = ids[: request.max_tokens]
            yield key, Rollout(request.prompt_ids, kept, [-1.0] * len(kept), 0, 0, is_cut=kept != ids)


def play_jobs(jobs, script, **limits):
    orders = [Order(job, group, group) for group, job in enumerate(jobs)]
    with contextlib.closing(LocalSampler(script)) as sampler:
        return Pool(Episodes(**limits)).play(orders, sampler, 0)


def play_puzzle(tokenizer, replies, **rules):
    """The episode, and the prompts that it gave."""
    left = iter(replies)
    script = Script(tokenizer, lambda _: next(left))
    (episode,) = play_jobs([puzzle_job(Environment(**rules), 0, Chat(tokenizer, None))], script)
    return episode, script.prompts
