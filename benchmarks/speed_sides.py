"""One side of benchmarks/speed.py: WORKLOAD SIDE SEED FOLDER. Both are timed by the same clock."""

import functools
import json
import random
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import datasets
import psutil
import torch
import transformers
import yaml
from speed_workloads import MODEL, WORKLOADS, Measured, Workload, synthetic_reward
from trl import GRPOConfig, GRPOTrainer

from grpo_api.benchmarks import Benchmark
from grpo_api.spec import GRPORunSpec
from grpo_api.validation import parse_run
from grpo_trainer.core.rollout import Request, Rollout
from grpo_trainer.learner.config import lora_config
from grpo_trainer.loop import Loop
from grpo_trainer.orchestrator.answer_play import AnswerPlay
from grpo_trainer.orchestrator.rounds import Rounds
from grpo_trainer.rewards.grader import Grader, GradingContext, Sample
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.sampling import in_process
from grpo_trainer.sampling.model_steps import ModelSteps
from grpo_trainer.storage import model_files
from grpo_trainer.train import train

EXAMPLES = Path(__file__).parents[1] / "examples"


def read_rows(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def manifest_of(work: Workload, seed: int, folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = yaml.safe_load((EXAMPLES / "quickstart.yaml").read_text())
    spec = manifest["spec"]
    del spec["benchmarks"]
    spec["dataset"]["path"] = str(EXAMPLES / spec["dataset"]["path"])
    spec["training"] |= {"maxSteps": work.steps, "seed": seed}
    spec["logging"] = {"tensorboard": False}
    if work.target_score:
        spec["training"]["learningRate"] = work.learning_rate
        return manifest
    tokenizer, chance = transformers.AutoTokenizer.from_pretrained(MODEL), random.Random(seed)
    words = [
        word[1:]
        for word in sorted(tokenizer.vocab)
        if word[0] == "Ġ" and word[1:].isascii() and word[1:].isalpha()
    ]
    rows = [
        {
            "prompt": " " + " ".join(chance.choices(words, k=work.prompt_tokens)),
            "useful": n >= work.equal_groups,
        }
        for n in range(work.groups)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if work.layers:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=work.layers)
        for part in (model, tokenizer):
            part.save_pretrained(folder / "model")
    return manifest | {
        "spec": spec
        | {
            "model": {
                "name": str(folder / "model") if work.layers else MODEL,
                "chatTemplate": "{{ messages[0].content }}",
            },
            "dataset": {"path": str(folder / "rows.jsonl"), "maxPromptTokens": work.prompt_tokens},
            "rewards": [{"name": "custom", "function": "speed_workloads:synthetic_reward"}],
            "algorithm": {"generations": work.generations},
            "training": {
                "maxSteps": work.steps,
                "seed": seed,
                "perDeviceBatchSize": work.micro_batch,
                "gradientAccumulationSteps": work.groups * work.generations // work.micro_batch,
                "gradientCheckpointing": work.checkpointing,
            },
            "rollout": {"maxCompletionTokens": work.completion_tokens[1]},
        }
    }


def lengths_of(work: Workload) -> list[int]:
    """Evenly spaced, and mixed within each group."""
    count, (shortest, longest) = work.groups * work.generations, work.completion_tokens
    lengths = [shortest + (longest - shortest) * n // (count - 1) for n in range(count)]
    return random.Random(0).sample(lengths, count)


def set_lengths(work: Workload) -> None:
    """Both sides' own loops generate, and only the moment at which a row ends is ours."""
    lengths, generate = torch.tensor(lengths_of(work)), transformers.GenerationMixin.generate

    def stock(model: Any, input_ids: torch.Tensor, **options: Any) -> torch.Tensor:
        if not work.generates:
            return torch.cat([input_ids, torch.randint(3, 40000, (len(lengths), int(lengths.max())))], 1)

        def end_on_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            is_due = ids.shape[1] - input_ids.shape[1] + 1 >= lengths
            scores[:, model.config.eos_token_id] = torch.where(is_due, 1e4, -1e4)
            return scores

        return generate(model, input_ids=input_ids, logits_processor=[end_on_time], **options)

    class Ours(ModelSteps):
        """Its keys count the batch's requests."""

        def __init__(self, model: Any, sampling: Any, stop_ids: Any, *others: Any, **options: Any) -> None:
            super().__init__(model, sampling, (), *others, **options)
            self.made_up: list[tuple[str, Rollout]] = []

        def add(self, key: str, request: Request) -> None:
            length = int(lengths[int(key)])
            if work.generates:
                super().add(key, replace(request, max_tokens=length))
            else:
                ids = torch.randint(3, 40000, (length,)).tolist()
                self.made_up.append((key, Rollout(request.prompt_ids, ids, None, request.group, 0)))

        def step(self) -> list[tuple[str, Rollout]]:
            return super().step() if work.generates else self.made_up

    transformers.GenerationMixin.generate, in_process.ModelSteps = stock, Ours


class Rewards:
    """Our rewards as a function for TRL, so that both sides learn from the same ones."""

    __name__ = "rewards"

    def __init__(self, spec: GRPORunSpec) -> None:
        self.grader = Grader(spec.rewards, GradingContext(spec.rollout.max_completion_tokens))

    def values(self, texts: list[str], rows: list[dict[str, Any]]) -> list[list[Any]]:
        samples = [Sample([], text, [], row, 0) for text, row in zip(texts, rows, strict=True)]
        return self.grader.settle(self.grader.grade(samples)).values

    def __call__(self, completions: Any, solution: list[str], **_: Any) -> list[float]:
        texts = [turns[0]["content"] for turns in completions]
        return list(map(sum, self.values(texts, [{"solution": each} for each in solution])))


def chat_of(spec: GRPORunSpec, row: dict[str, Any]) -> list[dict[str, str]]:
    system = [{"role": "system", "content": spec.dataset.system_prompt}] if spec.dataset.system_prompt else []
    return [*system, {"role": "user", "content": row["prompt"]}]


def held_out_score(model: Any, tokenizer: Any, spec: GRPORunSpec, rewards: Rewards) -> float:
    """Accuracy on the quickstart's held-out sums, sampled as its benchmark does, from fixed seeds."""
    rows, protocol = read_rows(EXAMPLES / "data/sums-held-out.jsonl"), Benchmark(name="custom")
    options = {"add_generation_prompt": True, "return_dict": False}
    requests = [
        Request(tokenizer.apply_chat_template(chat_of(spec, row), **options), 0, n)
        for n, row in enumerate(rows)
    ]
    sampling = spec.rollout.model_copy(update={"temperature": protocol.temperature, "top_p": protocol.top_p})
    steps = ModelSteps(model, sampling, {tokenizer.eos_token_id}, tokenizer.decode, 0, for_episodes=False)
    for number, request in enumerate(requests):
        steps.add(str(number), request)
    drawn: dict[str, Rollout] = {}
    while len(drawn) < len(requests):
        drawn.update(steps.step())
    texts = [
        tokenizer.decode(drawn[str(n)].completion_ids, skip_special_tokens=True) for n in range(len(rows))
    ]
    values = rewards.values(texts, rows)
    return sum(accuracy for accuracy, _ in values) / len(rows)


class Clock(transformers.TrainerCallback):
    def __init__(self, work: Workload, spec: GRPORunSpec, result: Path) -> None:
        self.measured, self._work, self._spec, self._result = Measured(), work, spec, result
        self._rewards = Rewards(spec) if work.target_score else None
        self.tokenizer = model_files.load_tokenizer(spec.model, model_files.fetch_description(spec.model))

    def time(self, owner: type, method: str, phase: list[float]) -> None:
        original: Callable[..., Any] = getattr(owner, method)

        @functools.wraps(original)
        def timed(*arguments: Any, **options: Any) -> Any:
            began = time.perf_counter()
            result = original(*arguments, **options)
            phase[-1] += time.perf_counter() - began
            return result

        setattr(owner, method, timed)

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        for parameter in model.parameters():  # weights that are only mapped would count as the update's
            parameter.sum()
        self.measured.loaded_mib = psutil.Process().memory_info().rss / 2**20
        Path("/proc/self/clear_refs").write_text("5")  # the peak counts from here

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.measured.generating.append(0)
        self.measured.grading.append(0)
        self._began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.measured.steps.append(time.perf_counter() - self._began)
        if not self.measured.scores:  # scoring has a peak of its own
            status = Path("/proc/self/status").read_text()
            self.measured.peak_mib = int(status.split("VmHWM:")[1].split()[0]) / 1024

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, model: Any, **_: Any) -> None:
        self.end_step(logs["frac_reward_zero_std"], model)

    def end_step(self, equal_groups: float, model: Any) -> None:
        measured, work = self.measured, self._work
        is_over = len(measured.steps) == work.steps
        measured.equal_groups.append(equal_groups)
        if self._rewards and work.target_score and len(measured.steps) % work.steps_per_score == 0:
            measured.scores.append(held_out_score(model, self.tokenizer, self._spec, self._rewards))
            is_over = is_over or measured.scores[-1] >= work.target_score
        if is_over:
            self._result.write_text(json.dumps(asdict(measured)))
            sys.exit()


def run_stock(spec: GRPORunSpec, folder: Path, clock: Clock) -> None:
    """In float32, with no checkpointing unless ours has it too, and with nothing saved or reported."""
    clock.time(GRPOTrainer, "_generate_single_turn", clock.measured.generating)
    clock.time(GRPOTrainer, "_calculate_rewards", clock.measured.grading)
    training = spec.training
    config = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32", "attn_implementation": "sdpa"},
        gradient_checkpointing=training.gradient_checkpointing,
        per_device_train_batch_size=training.per_device_batch_size,
        gradient_accumulation_steps=training.gradient_accumulation_steps,
        num_generations=spec.algorithm.generations,
        max_completion_length=spec.rollout.max_completion_tokens,
        learning_rate=training.learning_rate,
        lr_scheduler_type=training.scheduler,
        max_steps=training.max_steps,
        seed=training.seed,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    rows = [row | {"prompt": chat_of(spec, row)} for row in read_rows(Path(spec.dataset.path or ""))]
    GRPOTrainer(
        spec.model.name,
        synthetic_reward if spec.rewards[0].name == "custom" else Rewards(spec),
        config,
        datasets.Dataset.from_list(rows),
        processing_class=clock.tokenizer,
        callbacks=[clock],
        peft_config=lora_config(training.lora),
    ).train()


def run_ours(manifest: dict[str, Any], folder: Path, clock: Clock) -> None:
    clock.time(Rounds, "_sample", clock.measured.generating)
    clock.time(AnswerPlay, "grade", clock.measured.grading)
    next_batch, finish_step = Loop._next_batch, Loop._finish_step

    def begin(loop: Any) -> Any:
        if not clock.measured.steps:
            clock.on_train_begin(model=loop._learner.network.model)
        clock.on_step_begin()
        return next_batch(loop)

    def end(loop: Any, update: Any) -> None:
        clock.on_step_end()
        clock.end_step(loop._noted["frac_reward_zero_std"][-1], loop._learner.network.model)
        finish_step(loop, update)

    Loop._next_batch, Loop._finish_step = begin, end
    (folder / "run.json").write_text(json.dumps(manifest))
    env = dict.fromkeys(("RANK", "LOCAL_RANK", "GRPO_PROGRESS_PORT", "GRPO_LEADER_PORT"), "0") | {
        **dict.fromkeys(("WORLD_SIZE", "GRPO_ATTEMPT"), "1"),
        **dict.fromkeys(("GRPO_POD_IP", "MASTER_ADDR"), "127.0.0.1"),
        "GRPO_RUN_FILE": str(folder / "run.json"),
        "GRPO_RUN_DIR": str(folder / "run"),
    }
    train(Pod.from_environment(env), Reporter(1))


def main(name: str, side: str, seed: str, folder: str) -> None:
    work = WORKLOADS[name]
    manifest = manifest_of(work, int(seed), Path(folder))
    spec = parse_run(manifest, name).spec
    assert isinstance(spec, GRPORunSpec)
    clock = Clock(work, spec, Path(folder, "measured.json"))
    if not work.target_score:
        set_lengths(work)
    if side == "stock":
        run_stock(spec, Path(folder), clock)
    else:
        run_ours(manifest, Path(folder), clock)


if __name__ == "__main__":
    main(*sys.argv[1:])
