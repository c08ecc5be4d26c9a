"""A simulation of a run with a pool, beside colocated lockstep on the same number of GPUs.

    python benchmarks/scheduling.py [SERVERS+TRAINERS[@STALENESS] ...] [--batches 24]

The orchestrator, the router, the gates and the transfer of weights are the real ones, and run in real time.
Stand-ins take the places of vLLM and of the update, at the pace in scheduling_pace.py. Lockstep is worked
out from the same pace, with the load spread evenly and no time for anything but sampling and updating.
"""

import argparse
import contextlib
import gc
import json
import math
import multiprocessing
import re
import socket
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import scheduling_pace as pace
from scheduling_servers import LOOPBACK, TOKEN, TOKENS_AN_ID, Scale, ids_of, serve

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPLETIONS_A_GPU, GROUP = 64, 16
# What one core handles with time to spare. A real run spreads this work over its ranks and its pods.
_MOST_REQUESTS_A_BATCH, _REQUESTS_A_SECOND, _MOST_SPEED = 900, 64, 8
_LOCK_STEP_BATCHES = 40


@dataclass(frozen=True)
class Case:
    servers: int
    trainers: int
    staleness: int

    @classmethod
    def parse(cls, text: str) -> "Case":
        if not (found := re.fullmatch(r"(\d+)\+(\d+)(?:@(\d+))?", text)):
            raise argparse.ArgumentTypeError("write it as 16+8, or 16+8@2")
        return cls(int(found[1]), int(found[2]), int(found[3] or 4))

    @property
    def gpus(self) -> int:
        return self.servers + self.trainers

    @property
    def completions(self) -> int:
        return self.gpus * COMPLETIONS_A_GPU

    @property
    def scale(self) -> Scale:
        copies = next(n for n in (1, 2, 4, 8) if self.completions / n <= _MOST_REQUESTS_A_BATCH or n == 8)
        update = training_seconds(self.completions, 1.5 * pace.MEDIAN_TOKENS) / self.trainers
        return Scale(min(update * _REQUESTS_A_SECOND * copies / self.completions, _MOST_SPEED), copies)


def training_seconds(completions: int, mean_tokens: float) -> float:
    """On one GPU. A group's prompt is read once."""
    return completions * (mean_tokens + pace.PROMPT_TOKENS / GROUP) * pace.TRAINING_A_TOKEN


def lengths(count: int) -> list[int]:
    return [ids_of(seed) * TOKENS_AN_ID for seed in range(count)]


def lock_step_rate(case: Case) -> float:
    """In trained tokens a second, as are the other rates."""
    drawn, seconds = lengths(_LOCK_STEP_BATCHES * case.completions), 0.0
    for start in range(0, len(drawn), case.completions):
        batch = drawn[start : start + case.completions]
        seconds += max(pace.seconds_to_sample(batch[gpu :: case.gpus], GROUP) for gpu in range(case.gpus))
        seconds += training_seconds(len(batch), fmean(batch)) / case.gpus
    return sum(drawn) / seconds


def bounds(case: Case) -> tuple[float, float]:
    """The rate if the busier side never waited, and if no GPU did anything but the least possible work."""
    drawn = lengths(100_000)
    tokens = case.completions * fmean(drawn)
    training = training_seconds(case.completions, fmean(drawn))
    sampling = case.completions * fmean(map(pace.least_sampling_seconds, drawn))
    busier = max(training / case.trainers + pace.PUBLISHING_SECONDS, sampling / case.servers)
    return tokens / busier, tokens * case.gpus / (training + sampling)


def manifest_of(case: Case, folder: Path) -> dict[str, Any]:
    rows = (json.dumps({"prompt": f"Question {number}"}) + "\n" for number in range(20_000))
    (folder / "rows.jsonl").write_text("".join(rows))
    copies = case.scale.copies
    spec = {
        "model": {"name": str(folder / "model"), "chatTemplate": "{{ messages[0].content }}"},
        "dataset": {"path": str(folder / "rows.jsonl")},
        "rewards": [{"name": "format", "pattern": "(?s) .*"}],  # about half of the completions
        "algorithm": {"generations": GROUP // copies},
        "training": {
            "maxSteps": 10_000,
            "perDeviceBatchSize": 8,
            "gradientAccumulationSteps": case.completions // copies // 8,
        },
        "rollout": {
            "engine": "Pool",
            "pool": {"replicas": case.servers},
            "overlap": True,
            "maxStaleness": case.staleness,
            "maxCompletionTokens": pace.MOST_TOKENS // TOKENS_AN_ID,
        },
        "logging": {"tensorboard": False},
    }
    return {
        "apiVersion": "grpo-operator.dev/v1alpha1",
        "kind": "GRPORun",
        "metadata": {"name": "x"},
        "spec": spec,
    }


def open_orchestrator(case: Case, folder: Path, stack: contextlib.ExitStack) -> Any:
    """Returns once all its servers are ready."""
    # Not at the top, since the servers' process imports this file too.
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    from grpo_api.validation import parse_run
    from grpo_trainer.core.packing import Packing
    from grpo_trainer.orchestrator.open_sources import open_sources
    from grpo_trainer.orchestrator.orchestrator import Orchestrator
    from grpo_trainer.runtime.attempt import Attempt
    from grpo_trainer.runtime.pod import Pod
    from grpo_trainer.runtime.progress import Reporter
    from grpo_trainer.sampling.start import Policy, start_engine

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.chat_template = "{{ messages[0].content }}"
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, **shape))  # only its weights travel
    model.config.save_pretrained(folder / "model")
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    run, reporter = parse_run(manifest_of(case, folder), "the simulation"), Reporter(1)
    pod = Pod(
        run=run,
        run_dir=folder / "run",
        attempt=1,
        rank=0,
        local_rank=0,
        world_size=1,
        progress_address=(LOOPBACK, 0),
        leader_address=(LOOPBACK, 0),
        resume_dir=None,
        sidecar_port=None,
        weights_dir=folder / "weights",
        reward_path=(),
        sandbox_url=None,
        sandbox_token=None,
        pool_port=port,
        pool_token=TOKEN,
    )
    attempt = Attempt.take_over(pod, run.spec, reporter, None)
    sources = open_sources(pod, run.spec, tokenizer, reporter, attempt.ranks, stack)
    policy = Policy(
        model,
        folder / "model",
        tokenizer,
        stop_ids=[tokenizer.eos_token_id],
        text=tokenizer.decode,
        whole=lambda: contextlib.nullcontext(model),
        logprobs=lambda ids: [-1.0] * (len(ids) - 1),
    )
    engine = start_engine(run.spec, policy, pod, attempt.ranks, lambda: None, lambda reason: None)
    arguments = case.servers, folder, f"http://{LOOPBACK}:{port}", case.scale
    (servers := multiprocessing.get_context("spawn").Process(target=serve, args=arguments)).start()
    stack.callback(servers.kill)
    engine.sync(0)
    while engine.take_metrics()["samplers/ready"] < case.servers:
        assert servers.is_alive()
        time.sleep(0.5)
    packing = Packing(max_tokens=16384, shares_prompts=True, max_padded_rows=8, needs_all=True)
    orchestrator = Orchestrator(run.spec, sources, engine, packing, attempt, pod.run_dir)
    return stack.enter_context(contextlib.closing(orchestrator))


def simulate(case: Case, batches: int) -> tuple[float, list[dict[str, float]]]:
    """Gives the rate and each batch's metrics. It leaves out the first batches, in which the window fills."""
    from transformers import TrainerState

    state, speed, rows = TrainerState(max_steps=10_000), case.scale.speed, []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="grpo-scheduling-")))
        (folder / "weights").mkdir()
        orchestrator = open_orchestrator(case, folder, stack)
        gc.freeze()  # as the trainer does with its imports
        for _ in range(case.staleness + 2 + batches):
            started = time.monotonic()
            row = dict(orchestrator.next_batch(state).metrics)
            mean_tokens = row["completions/mean_length"] * TOKENS_AN_ID
            update = training_seconds(case.completions, mean_tokens) / case.trainers
            time.sleep((update + pace.PUBLISHING_SECONDS) / speed)
            state.global_step += 1
            seconds = (time.monotonic() - started) * speed
            rows.append(row | {"tokens": mean_tokens * case.completions, "seconds": seconds})
    rows = rows[-batches:]
    return math.fsum(row["tokens"] for row in rows) / math.fsum(row["seconds"] for row in rows), rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    usual = map(Case.parse, ["5+3", "20+12", "64+40"])
    parser.add_argument("cases", nargs="*", type=Case.parse, default=list(usual))
    parser.add_argument("--batches", type=int, default=24)
    flags = parser.parse_args()
    heads = "Servers + trainers", "maxStaleness", "Times lockstep", "Of the bound", "Of the least work"
    print("|", " | ".join([*heads, "Age: most, mean"]), "|\n" + "| --- " * 6 + "|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for case in flags.cases:
            (rate, rows), (bound, ideal) = (
                processes.submit(simulate, case, flags.batches).result(),
                bounds(case),
            )
            oldest = max(row["sampling/staleness"] for row in rows)
            mean = fmean(row["sampling/mean_staleness"] for row in rows)
            gain = rate / lock_step_rate(case)
            print(
                f"| {case.servers} + {case.trainers} | {case.staleness} | {gain:.2f} | "
                f"{rate / bound:.0%} | {rate / ideal:.0%} | {oldest:g}, {mean:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
