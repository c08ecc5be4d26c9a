"""Memory and time of playing many episodes at once, with a thread each and on a shared event loop.

python benchmarks/episodes.py [--episodes 2048] [--kind workflow] [--concurrency SharedLoop]

The workflow is multi_turn, with OpenAI's client, the endpoint and a grader. The environment is the cube. No
model runs: the sampler answers from a script, and only once every episode has asked, so all are under way at
once. Each figure is from a process of its own. Its memory includes the imports, and its times do not.
"""

import argparse
import contextlib
import gc
import json
import multiprocessing
import queue
import resource
import string
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo_api.environments import Environment, Game
from grpo_api.episodes import Episodes
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.rollout import Request, Rollout
from grpo_trainer.data.prompts import load_prompts
from grpo_trainer.environments.playing import puzzle_job
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.play import Job
from grpo_trainer.episodes.pool import Order, Pool
from grpo_trainer.rewards.grader import GradingContext
from grpo_trainer.workflows.playing import player_of

TURNS, TOKENS, GROUP = 5, 2000, 8
# Python shares the objects of small numbers, so low ids would take less memory than a real vocabulary's.
FIRST_ID = 1000
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def character_tokenizer() -> Any:
    tokens = [*(f"<unused{number}>" for number in range(FIRST_ID)), *string.printable, "<unk>"]
    backend = Tokenizer(models.WordLevel({token: at for at, token in enumerate(tokens)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", chat_template=TEMPLATE)


class ScriptedSampler:
    """Answers with letters, as many as bring an episode to TOKENS with its last turn."""

    def __init__(self, episodes: int) -> None:
        self._episodes, self._turn = episodes, 0
        self._arrivals = queue.SimpleQueue[tuple[Request, Future[Rollout]]]()
        self._open: list[tuple[Request, Future[Rollout]]] = []

    def submit(self, request: Request) -> Future[Rollout]:
        self._arrivals.put((request, future := Future[Rollout]()))
        return future

    def pump(self) -> bool:
        with contextlib.suppress(queue.Empty):
            self._open.append(self._arrivals.get(timeout=0.02))
        if len(self._open) == self._episodes:
            self._turn += 1
            for request, future in self._open:
                count = max(TOKENS * self._turn // TURNS - len(request.prompt_ids), 20)
                ids = [FIRST_ID + 10 + (request.seed + at) % 26 for at in range(count)]
                logprobs = [-1 / (1 + at) for at in range(count)]
                future.set_result(Rollout(request.prompt_ids, ids, logprobs, request.group, 0))
            self._open = []
        return bool(self._open)


@contextlib.contextmanager
def jobs_of(kind: str, concurrency: str, count: int) -> Iterator[list[Job]]:
    tokenizer = character_tokenizer()
    chat = Chat(tokenizer, None)
    if kind == "environment":
        rules = Environment(mix=[Game(name="rubiks_cube", scramble_depth=5)], max_turns=TURNS)
        jobs = [puzzle_job(rules, number, chat) for number in range(count)]
        yield jobs if concurrency == "SharedLoop" else [replace(j, play_on_shared_loop=None) for j in jobs]
        return
    with tempfile.TemporaryDirectory(prefix="grpo-episodes-") as folder:
        rows = Path(folder, "rows.jsonl")
        rows.write_text("".join(json.dumps({"prompt": f"Solve {n}. " * 10}) + "\n" for n in range(count)))
        spec = GRPORunSpec.model_validate(
            {
                "model": {"name": "unused/model"},
                "dataset": {"path": str(rows), "maxPromptTokens": TOKENS},
                "rewards": [{"name": "format"}],
                "workflow": {"name": "multi_turn", "maxTurns": TURNS, "concurrency": concurrency},
                "episodes": {"groups": 1},
            }
        )
        prompts = load_prompts(spec, tokenizer)
        with player_of(spec, chat, GradingContext(TOKENS), None) as player:
            yield [player.job(prompts, index) for index in prompts.kept]


def measure(kind: str, concurrency: str, count: int, batches: int) -> dict[str, float]:
    """Gives the mean times of a batch of `count` episodes. Each has new tasks, whose prompts no cache has."""
    with jobs_of(kind, concurrency, -(-count * batches // GROUP)) as jobs:
        orders = [Order(jobs[at // GROUP], at // GROUP, at) for at in range(count * batches)]
        # What is imported or compiled on first use would flatter the ratio.
        Pool(Episodes()).play(orders[:1], ScriptedSampler(1), 0)
        gc.freeze()  # as the trainer does with its imports
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        wall, cpu = time.perf_counter(), time.process_time()
        for start in range(0, len(orders), count):
            own = orders[start : start + count]
            episodes = Pool(Episodes(max_concurrent=count)).play(own, ScriptedSampler(count), 0)
        wall, cpu = (time.perf_counter() - wall) / batches, (time.process_time() - cpu) / batches
    assert all(len(each.steps) == TURNS and not each.error for each in episodes)
    tokens = sum(len(turn.prompt_ids) + len(turn.completion_ids) for each in episodes for turn in each.steps)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"wall": wall, "cpu": cpu, "before": before / 1024, "peak": peak / 1024, "tokens": tokens / count}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--episodes", type=int, default=2048)
    parser.add_argument("--kind", choices=["workflow", "environment"], action="append")
    parser.add_argument("--concurrency", choices=["SharedLoop", "Threads"], action="append")
    arguments = parser.parse_args()
    counts, spawn = (round(arguments.episodes / 10), arguments.episodes), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes:
        for concurrency in arguments.concurrency or ["SharedLoop", "Threads"]:
            for kind in arguments.kind or ["workflow", "environment"]:
                # One small batch is too short to time.
                few = processes.submit(measure, kind, concurrency, counts[0], 10).result()
                many = processes.submit(measure, kind, concurrency, counts[1], 1).result()
                for count, figures in zip(counts, (few, many), strict=True):
                    print(
                        "{}, {}, {} episodes of {tokens:.0f} tokens: {wall:.2f} s, {cpu:.2f} s of CPU, "
                        "peak {peak:.0f} MiB, {before:.0f} MiB before".format(
                            kind, concurrency, count, **figures
                        )
                    )
                wall, cpu = many["wall"] / few["wall"], many["cpu"] / few["cpu"]
                print(
                    f"  10 times the episodes: {wall:.1f} times the time, {cpu:.1f} times the CPU", flush=True
                )


if __name__ == "__main__":
    main()
