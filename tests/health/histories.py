"""Made-up runs: rows as TRL logs them, and folders as the trainer leaves them."""

import json
import math
import random
from pathlib import Path

import pytest

from grpo_api.benchmarks import results_path
from grpo_trainer.health import History, diagnose
from support.runs import make_run

GAP = "sampling/sampling_logp_difference/mean"


def real_log(name):
    path = Path(__file__).parents[3] / "shared/data/logs" / f"{name}.json"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return path


def rising(fraction):
    return 0.3 + 0.35 * fraction


def flat(_):
    return 0.4


def rise_and_fall(fraction):
    return 0.2 + fraction if fraction < 0.6 else max(0.1, 0.8 - 7 * (fraction - 0.6))


def noisy_rows(steps=200, accuracy=rising, *, form=flat, seed=0, groups=8, iterations=1):
    """Groups of 8 pass or fail, on prompts of mixed difficulty. Gradients and the KL have heavy tails."""
    chance, rows, wander = random.Random(seed), [], 0.0
    for step in range(1, steps + 1):
        row = {
            "step": step,
            "loss": chance.gauss(0, 0.02),
            "grad_norm": 0.3 * chance.paretovariate(1.2),
            "kl": 0.02 * step / steps * chance.paretovariate(1.0),
        }
        if (step - 1) % iterations == 0:
            wander = 0.9 * wander + chance.gauss(0, 0.005)
            mean = min(max(accuracy(step / steps) + wander, 0.01), 0.99)
            odds = [chance.betavariate(3 * mean, 3 * (1 - mean)) for _ in range(groups)]
            passed = [sum([chance.random() < each for _ in range(8)]) for each in odds]
            right, tidy = sum(passed) / (8 * groups), form(step / steps) + chance.gauss(0, 0.1 / groups**0.5)
            row |= {
                "reward": right + tidy,
                "rewards/accuracy/mean": right,
                "rewards/format/mean": tidy,
                "frac_reward_zero_std": sum(count in (0, 8) for count in passed) / groups,
                "completions/clipped_ratio": chance.betavariate(groups, 11 * groups),
                GAP: 0.01 * math.exp(chance.gauss(0, 0.3)),
            }
        rows.append(row)
    return rows


def sparse_rows(steps=400, *, seed=0, every=10, equal_share=0.8):
    """One group a step, whose rewards are mostly equal. A row has the last gradient and the mean rewards."""
    chance, rows = random.Random(seed), []
    for step in range(every, steps + 1, every):
        equal = [chance.random() < equal_share for _ in range(every)]
        share = sum(equal) / every
        gradient = 0.0 if equal[-1] else chance.uniform(0.1, 1)
        row = {"reward": chance.gauss(rising(step / steps), 0.03), "reward_std": 0.4 * (1 - share)}
        rows.append(row | {"step": step, "loss": 0.0, "grad_norm": gradient, "frac_reward_zero_std": share})
    return rows


def timed_rows(steps=30, *, seconds=60, trainer=0.5, samplers=0.5, grading=0, late=0, servers=4, **more):
    """Steps that each take a batch. The trainer's waits and the samplers' are shares of the time."""
    row = {
        "loss": 0.1,
        "reward": 0.5,
        "attempt": 1,
        "time/generating": seconds * (trainer - grading),
        "time/grading": seconds * grading,
        "time/updating": seconds * (1 - trainer),
        "samplers/ready": servers,
        "samplers/seconds": seconds * servers,
        "samplers/idle_seconds": seconds * servers * samplers,
        "samplers/lost": 0,
    }
    if staleness := more.pop("staleness", None):
        row["sampling/staleness"], row["sampling/mean_staleness"] = staleness, staleness / 2
        row["sampling/late_wait_seconds"] = seconds * late
    first = more.pop("first", 1)
    return [row | more | {"step": step} for step in range(first, first + steps)]


def changed(rows, steps, changes):
    return [row | changes if row["step"] in steps else row for row in rows]


def history_of(rows, spec=None, total_steps=None):
    history = History(spec, total_steps)
    for row in rows:
        history.add(row["step"], row)
    return history


def reasons(history):
    return [finding.reason for finding in diagnose(history)]


def ever_found(rows, spec=None):
    """The first step at which each reason is given, with a look at every step."""
    history, first = History(spec, len(rows)), {}
    for row in rows:
        history.add(row["step"], row)
        first = dict.fromkeys(reasons(history), row["step"]) | first
    return first


def append_rows(file, rows):
    with file.open("a") as lines:
        for row in rows:
            finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
            print(json.dumps(finite), file=lines)


def write_folder(folder, rows, name="demo", **spec):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "spec.json").write_text(json.dumps(make_run(name, **spec).to_json()))
    append_rows(folder / "metrics.jsonl", rows)
    return folder


def write_score(folder, step, score, *, base=0.4, error=0.02, label="math_500"):
    summary = {"score": score, "stderr": error, "problems": 500}
    if step:
        gain = score - base
        summary |= {"gain": gain, "gainLow": gain - 1.96 * error, "gainHigh": gain + 1.96 * error}
    (place := folder / results_path(label, step)).mkdir(parents=True, exist_ok=True)
    (place / "summary.json").write_text(json.dumps(summary))


def write_state(file, rows, **fields):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"global_step": len(rows), "log_history": rows, **fields}, indent=2))
    return file
