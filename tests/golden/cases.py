"""The golden runs. Their paths are relative to a copy of `stored/inputs`.

A run's `checkpoints.every` is the step of its stored checkpoint. Where there is data, that step lies within
the second epoch, and the run goes on into the third.
"""

from support.runs import manifest, merged

ROW_COUNTS = (7, 11, 13)

_SHARED = {
    "model": {"name": "model"},
    "training": {"learningRate": 0.005, "maxSteps": 7, "gradientAccumulationSteps": 2, "seed": 42},
    "checkpoints": {"every": 4, "keep": 10},
    # With a smaller one, Adam turns the rounding noise in a gradient near zero into a whole step.
    "trainerArgs": {"adam_epsilon": 1e-3},
    "restarts": {"limit": 0},
    "preflight": {"enabled": False},
    "logging": {"tensorboard": False},
}
_HAS_DIGIT = {"name": "format", "pattern": ".*[012].*"}
_THREE_EPOCHS = {"maxSteps": None, "epochs": 3}


def _run(kind, *layers):
    spec = _SHARED
    for layer in layers:
        spec = merged(spec, layer)
    return manifest("golden") | {"kind": kind, "spec": spec}


def _answers(*layers, **spec):
    """A batch has two prompts. An epoch has three batches, and leaves one prompt out."""
    least = {
        "dataset": {"path": "rows-7.jsonl", "maxPromptTokens": 64},
        "rewards": [_HAS_DIGIT],
        "algorithm": {"generations": 4},
        "training": {"perDeviceBatchSize": 4},
        "rollout": {"maxCompletionTokens": 6},
    }
    return _run("GRPORun", least, *layers, spec)


def _environment(*layers, **spec):
    least = {
        "environment": {
            "mix": [{"name": "frozen_lake", "size": 2, "instruction": "Go."}],
            "maxTurns": 3,
            "think": False,
            "maxPromptTokens": 1024,
        },
        "episodes": {"groups": 2, "updates": 2, "keepTraces": 0},
        "algorithm": {"generations": 4},
        "training": {"maxSteps": 8, "gradientAccumulationSteps": None},
        "rollout": {"maxCompletionTokens": 2},
    }
    return _run("GRPORun", least, *layers, spec)


def _sft(*layers, **spec):
    """An epoch has six micro-batches, and the last has one example."""
    least = {
        "dataset": {"path": "rows-11.jsonl", "promptColumn": "prompt", "completionColumn": "solution"},
        "training": {"perDeviceBatchSize": 2, **_THREE_EPOCHS},
    }
    return _run("SFTRun", least, *layers, spec)


def _two_ranks(sharding, **training):
    return {"workers": {"nodes": 2}, "training": {"sharding": sharding, **training}}


_REFILLED = {
    "algorithm": {"dynamicSampling": {"maxRounds": 2}},
    "rewards": [{"name": "format", "pattern": "[0-3].*"}],
}

ONE_RANK = {
    "plain": _answers(
        rewards=[_HAS_DIGIT, {"name": "custom", "function": "golden.own:digits", "weight": 0.5}],
        training={
            **_THREE_EPOCHS,
            "scheduler": "cosine",
            "warmupRatio": 0.2,
            "weightDecay": 0.1,
            "maxGradNorm": 0.9,
        },
    ),
    "iterations": _answers(
        algorithm={"iterations": 2, "epsilon": 0.02, "epsilonHigh": 0.05},
        training={"maxSteps": 14},
        checkpoints={"every": 8},
    ),
    "two-steps-from-a-batch": _answers(
        algorithm={"loss": "grpo"},
        training={"perDeviceBatchSize": 2, "maxSteps": 13},
        trainerArgs={"steps_per_generation": 4},
        checkpoints={"every": 8},
    ),
    "two-batches-in-a-step": _answers(
        dataset={"path": "rows-13.jsonl"},
        training={"perDeviceBatchSize": 8},
        trainerArgs={"steps_per_generation": 1},
    ),
    # An epoch's three batches make a whole step and half a step.
    "short-step-ends-an-epoch": _answers(
        training={"perDeviceBatchSize": 8, **_THREE_EPOCHS},
        trainerArgs={"steps_per_generation": 1},
        checkpoints={"every": 3},
    ),
    "dynamic-sampling": _answers(_REFILLED),
    "kl": _answers(
        algorithm={"beta": 0.1, "loss": "dr_grpo", "scaleRewards": "batch"}, rollout={"temperature": 0.8}
    ),
    "moving-reference": _answers(
        algorithm={"beta": 0.1},
        trainerArgs={"sync_ref_model": True, "ref_model_sync_steps": 3, "ref_model_mixup_alpha": 0.5},
    ),
    "lora": _answers(algorithm={"beta": 0.1}, training={"lora": {"rank": 2}}),
    "not-packed": _answers(update={"packed": False}),
    "environment": _environment(algorithm={"beta": 0.1}),
    "workflow": _answers(
        workflow={"name": "custom", "function": "golden.own:chat"},
        rewards=None,
        episodes={"groups": 2, "keepTraces": 0, "advantages": {"credit": "PerStep", "discount": 0.5}},
        training={"gradientAccumulationSteps": None, "perDeviceBatchSize": None},
        rollout={"maxCompletionTokens": 4},
    ),
    "sft": _sft(training={"weightDecay": 0.1}),
    # An epoch's last step has one micro-batch.
    "sft-lora": _sft(
        dataset={"path": "rows-13.jsonl"}, training={"lora": {"rank": 2}}, checkpoints={"every": 5}
    ),
}
TWO_RANKS = {
    "ddp": _answers(_two_ranks("DDP", perDeviceBatchSize=2), _REFILLED),
    "zero2": _answers(_two_ranks("ZeRO2", perDeviceBatchSize=2), training={"maxGradNorm": 0.9}),
    "zero3": _answers(_two_ranks("ZeRO3", perDeviceBatchSize=2), algorithm={"beta": 0.1}),
    "zero3-environment": _environment(
        _two_ranks("ZeRO3"), training={"maxSteps": 4}, checkpoints={"every": 2}
    ),
    "zero3-sft": _sft(_two_ranks("ZeRO3", perDeviceBatchSize=1)),
}
CASES = ONE_RANK | TWO_RANKS


def checkpoint_step(name):
    return CASES[name]["spec"]["checkpoints"]["every"]
