"""Finds where a run first departs from its golden run."""

import gzip
import json
import math
from functools import partial
from operator import itemgetter

import torch
from safetensors.torch import load_file

from golden.cases import CASES, checkpoint_step
from golden.running import START, STORED, seen_in, weight_files

LIMIT = 1e-4
"""Of the weights' difference, relative to the whole update, and of any other number's, relative to itself."""
NEAR_ZERO = 1e-5

# These metrics are plain means over a step's tokens. In the recordings of these cases they are weighted means
# of the micro-batches' means, so only their size compares. `learner/test_metrics.py` holds their values.
_TOKEN_MEANS = ("entropy", "kl", "clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean")
_WEIGHTED = ("environment", "zero3-environment", "two-batches-in-a-step", "short-step-ends-an-epoch")
_WEIGHTED_LIMIT = 0.2


def golden_of(name):
    return json.loads(gzip.decompress((STORED / name / "golden.json.gz").read_bytes()))


def distance(first, second):
    return torch.cat([(first[key].double() - second[key]).flatten() for key in first]).norm().item()


def _is_close(new, golden, limit=LIMIT):
    if new is None or golden is None:
        return new is golden
    return math.isclose(new, golden, rel_tol=limit, abs_tol=NEAR_ZERO)


def in_order(entries):
    """An order that no shuffling, packing or count of ranks changes."""

    def key(entry):
        values = [round(value or 0, 3) for value in entry.get("values", ())]
        return entry["step"], entry["prompt"], entry.get("seed"), entry["completion"], values

    return sorted(entries, key=key)


def _of_step(entries, step):
    return [entry for entry in entries if entry["step"] == step]


def _unmatched(what, new, golden):
    """Compares two lists, whatever their order."""
    extra, missing = list(new), []
    for each in golden:
        if each in extra:
            extra.remove(each)
        else:
            missing.append(each)
    if extra or missing:
        yield (
            f"{what} differ. Of {len(new)}, {len(extra)} are not golden, such as {extra[:1]}. "
            f"Of the golden {len(golden)}, {len(missing)} are missing, such as {missing[:1]}"
        )


def _sample_differences(new, golden):
    """An episode's later prompts hold its earlier replies, so the tokens of like requests come first."""
    completions = {(each["seed"], tuple(each["prompt"])): each["completion"] for each in golden}
    for each in in_order(new):
        wanted = completions.get((each["seed"], tuple(each["prompt"])))
        if wanted not in (None, each["completion"]):
            yield f"the tokens sampled with seed {each['seed']} are {each['completion']}, not {wanted}"
            break
    for what, pick in (
        ("the requests' seeds", itemgetter("seed")),
        ("the prompts", itemgetter("prompt")),
        ("the pairs of a seed and a prompt", itemgetter("seed", "prompt")),
    ):
        yield from _unmatched(what, list(map(pick, new)), list(map(pick, golden)))


def _advantage_differences(new, golden):
    sequences = ([(each["prompt"], each["completion"]) for each in side] for side in (new, golden))
    yield from _unmatched("the prompts and completions that are trained on", *sequences)
    for ours, theirs in zip(in_order(new), in_order(golden), strict=False):
        if not all(map(_is_close, ours["values"], theirs["values"])):
            yield (
                f"the advantages are {ours['values']}, not {theirs['values']}, "
                f"for the completion {ours['completion']} of the prompt {ours['prompt']}"
            )
            break


def is_repeatable(metric):
    """Whether its value follows from the run alone."""
    return metric != "attempt" and not any(
        word in metric for word in ("time/", "_time", "timestamp", "seconds")
    )


def _metric_differences(case, new, golden):
    limits = dict.fromkeys(_TOKEN_MEANS, _WEIGHTED_LIMIT) if case in _WEIGHTED else {}
    if "steps_per_generation" in CASES[case]["spec"]["trainerArgs"]:
        limits["update/passes"] = 0.5  # two batches of one step share no micro-batch
    if case == "zero3-sft":  # in an epoch's last step, the recording counts one rank's tokens alone
        limits |= {"entropy": _WEIGHTED_LIMIT, "num_tokens": _WEIGHTED_LIMIT, "mean_token_accuracy": 1}
    if len(new) != len(golden):
        yield f"there are {len(new)} rows of metrics, not {len(golden)}"
    for ours, theirs in zip(new, golden, strict=False):
        if names := sorted(name for name in ours.keys() ^ theirs.keys() if is_repeatable(name)):
            yield "the metrics' names differ: " + ", ".join(
                f"{name} is {'new' if name in ours else 'missing'}" for name in names
            )
        shared = filter(is_repeatable, (name for name in theirs if name in ours))
        if wrong := [
            name for name in shared if not _is_close(ours[name], theirs[name], limits.get(name, LIMIT))
        ]:
            yield "; ".join(f"{name} is {ours[name]}, not {theirs[name]}" for name in wrong)


def weight_errors(folder, name):
    """For the model and any adapter, the distance from the golden weights over the golden update's size."""
    files, sizes = weight_files(folder), golden_of(name)["update_sizes"]
    assert files.keys() == sizes.keys(), "the parts of the last export differ"
    errors = {}
    for part, size in sizes.items():
        new, golden = load_file(files[part]), load_file(STORED / name / f"{part}.safetensors")
        assert new.keys() == golden.keys(), f"the names of the {part}'s weights differ"
        errors[part] = distance(new, golden) / size
    return errors


def differences(folder, name, origin):
    """Yields a sentence for each, from the earliest on."""
    new, golden = seen_in(folder), golden_of(name)
    done = 0 if origin == START else checkpoint_step(name)
    for key in ("samples", "advantages"):
        golden[key] = [entry for entry in golden[key] if entry["step"] > done]
    checks = {
        "samples": _sample_differences,
        "advantages": _advantage_differences,
        "metrics": partial(_metric_differences, name),
    }
    for step in sorted({entry["step"] for side in (new, golden) for key in checks for entry in side[key]}):
        for key, check in checks.items():
            for difference in check(_of_step(new[key], step), _of_step(golden[key], step)):
                yield f"step {step}: {difference}"
    if origin == START:
        names = (sorted(filter(is_repeatable, set().union(*side["metrics"]))) for side in (new, golden))
        yield from _unmatched("the names of all steps' metrics", *names)
    for part, error in weight_errors(folder, name).items():
        if not error < LIMIT:
            yield f"after the last step: the {part}'s weights are off by {error:.1e} of the update's size"
