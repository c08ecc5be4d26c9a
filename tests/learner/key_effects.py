"""The keys of trainerArgs that change a run's numbers. As a script, it is a rank of torchrun."""

import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import torch
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from learner import parity
from support.in_process import train_manifest
from support.local import metrics_of, weights_of
from support.own_rewards import letter_share, letters
from support.runs import SUMS, merged, sft_manifest, write_rows


@dataclass(frozen=True)
class Context:
    """A run in which some keys have an effect."""

    spec: dict = field(default_factory=dict)
    stock: dict = field(default_factory=dict)
    """The same for stock TRL, which also gets the spec's trainerArgs."""
    model: str = "dense"
    data: str = "pairs"
    """The form of an SFTRun's examples."""

    def having(self, spec=None, stock=None, **keys):
        changed = merged(merged(self.spec, spec or {}), {"trainerArgs": keys})
        return Context(changed, self.stock | (stock or {}), self.model, self.data)

    @property
    def arguments(self):
        return self.stock | self.spec.get("trainerArgs", {})


@dataclass(frozen=True)
class Effect:
    key: str
    value: object
    context: Context
    metrics: tuple = ()
    """What both trainers must log alike, beside the loss."""
    moves_weights: bool = True
    """If not, the key shows in the first of `metrics`."""
    has_oracle: bool = True
    """Stock TRL is none where the two draw other random numbers, or round in other places."""
    along: dict = field(default_factory=dict)
    """Keys that the effect needs, and that are refused without this one."""

    @property
    def changed(self):
        return self.context.having(**{self.key: self.value}, **self.along)


def steps(context, count):
    return context.having({"training": {"maxSteps": count}}, {"max_steps": count})


def _optimiser_rows(context):
    # Adam divides by the size of a gradient, which for a tiny one would magnify the rounding of its sum.
    slowly = steps(context, 2).having({"training": {"learningRate": 0.01}}, {"learning_rate": 0.01})
    adam = slowly.having(optim="adamw_torch", adam_epsilon=1e-4)
    return [
        Effect("adam_beta1", 0.5, adam),
        Effect("adam_beta2", 0.5, adam),
        Effect("adam_epsilon", 1e-2, adam),
        *(
            Effect("optim", name, slowly.having(adam_epsilon=1e-4))
            for name in ("adamw_torch", "adamw_torch_fused")
        ),
        Effect("optim", "adafactor", slowly),
        *(Effect("optim", name, slowly.having(optim_args="eps=1e-4")) for name in ("adagrad", "rmsprop")),
        Effect("optim", "sgd", adam),
        Effect("optim_args", "momentum=0.9, nesterov=true", slowly),
    ]


_SHORT = Context({"rollout": {"maxCompletionTokens": 12}}, {"max_completion_length": 12})
_REUSED = _SHORT.having({"algorithm": {"iterations": 2}}, {"num_iterations": 2})
# Packed, a metric is a mean over the step's trained sequences, where TRL's is one of micro-batches' means.
_UNPACKED = _SHORT.having({"update": {"packed": False}})
_KL = steps(_UNPACKED, 3).having({"algorithm": {"beta": 0.5}}, {"beta": 0.5})
_SYNCED = _KL.having(sync_ref_model=True, ref_model_sync_steps=1)
_SAPO = _REUSED.having({"algorithm": {"loss": "sapo"}}, {"loss_type": "sapo"})
_VESPO = _REUSED.having({"algorithm": {"loss": "vespo"}}, {"loss_type": "vespo"}).having(_UNPACKED.spec)
_BONUS = steps(_SHORT, 3).having(entropy_coef=0.1)
# A random model's entropy is about 4.6, so this target keeps the coefficient rising.
ADAPTIVE = _BONUS.having(use_adaptive_entropy=True, entropy_target=9, entropy_coef_delta=0.5)
_STEERED = ("entropy_coef", "policy_loss")
_TWO_REWARDS = [
    {"name": "custom", "function": "support.own_rewards:recording_letters", "alias": "letters"},
    {"name": "custom", "function": "support.own_rewards:letter_share", "weight": 3},
]
_OTHER_NORM = {"rms_norm_eps": 0.01}

OF_GRPO = [
    *_optimiser_rows(_SHORT),
    Effect("cast_lm_head_to_fp32", True, _SHORT.having({"model": {"dtype": "bfloat16"}}), has_oracle=False),
    Effect("delta", 1.01, _REUSED),
    Effect("disable_dropout", True, _SHORT.having({"training": {"lora": {"rank": 4, "dropout": 0.5}}})),
    Effect("entropy_coef", 0.1, _SHORT, _STEERED),
    Effect("entropy_coef_delta", 0.2, ADAPTIVE, _STEERED),
    Effect("entropy_coef_max", 0.2, ADAPTIVE, _STEERED),
    Effect("entropy_coef_min", 0.05, ADAPTIVE.having(entropy_target=1), _STEERED, moves_weights=False),
    Effect("entropy_target", 1, ADAPTIVE, _STEERED),
    Effect("generation_kwargs", {"top_k": 2}, _SHORT, has_oracle=False),
    Effect("importance_sampling_level", "sequence", _REUSED),
    Effect("model_init_kwargs", _OTHER_NORM, _SHORT),
    Effect(
        "multi_objective_aggregation",
        "normalize_then_sum",
        _SHORT.having({"rewards": _TWO_REWARDS}, {"reward_weights": [1, 3]}),
    ),
    Effect("neftune_noise_alpha", 5, _SHORT, has_oracle=False),
    Effect("off_policy_mask_threshold", 0.01, _REUSED),
    Effect("ref_model_mixup_alpha", 0.1, _SYNCED, ("kl",)),
    Effect("ref_model_sync_steps", 2, _SYNCED, ("kl",)),
    Effect("router_aux_loss_coef", 0.5, Context(_UNPACKED.spec, _SHORT.stock, "experts"), ("aux_loss",)),
    Effect("sapo_temperature_neg", 8, _SAPO),
    Effect("sapo_temperature_pos", 8, _SAPO),
    Effect("shuffle_dataset", False, _SHORT),
    Effect("steps_per_generation", 4, steps(_SHORT, 2)),
    Effect("sync_ref_model", True, _KL, ("kl",), along={"ref_model_sync_steps": 1}),
    Effect("top_entropy_quantile", 0.5, _SHORT),
    Effect("use_adaptive_entropy", True, _BONUS, _STEERED),
    Effect("use_bias_correction_kl", False, _KL, ("kl",)),
    *(
        Effect(f"vespo_{name}", 1, _VESPO, ("vespo/phi_seq_mean",))
        for name in ("k_neg", "k_pos", "lambda_neg", "lambda_pos")
    ),
]

_PAIRS, _CHATS, _TEXTS = (Context(data=form) for form in ("pairs", "chats", "texts"))
_CUT = _TEXTS.having({"sequences": {"maxTokens": 8}}, {"max_length": 8})
_PACKED = _CUT.having({"sequences": {"packing": True}}, {"packing": True})
_MARKED = (
    "{% for m in messages %}{% if m.role == 'user' %}u:{{ m.content }}\n"
    "{% else %}{% generation %}a:{{ m.content }}<eos>{% endgeneration %}{% endif %}{% endfor %}"
)

OF_SFT = [
    *_optimiser_rows(_PAIRS),
    Effect("assistant_only_loss", True, _CHATS.having({"model": {"chatTemplate": _MARKED}})),
    Effect("completion_only_loss", False, _PAIRS),
    Effect("data_seed", 7, _PAIRS),
    Effect("dataloader_drop_last", True, steps(_PAIRS, 3), ("epoch",)),
    Effect("eos_token", "!", _TEXTS),
    Effect("include_num_input_tokens_seen", True, _PAIRS, ("num_input_tokens_seen",), moves_weights=False),
    Effect("label_smoothing_factor", 0.2, _PAIRS),
    Effect("loss_type", "dft", _PAIRS),
    Effect("loss_type", "chunked_nll", _PAIRS.having(loss_type="dft")),
    Effect("model_init_kwargs", _OTHER_NORM, _PAIRS),
    Effect("neftune_noise_alpha", 5, steps(_PAIRS, 2)),
    Effect("packing_strategy", "bfd_split", _PACKED),
    Effect("packing_strategy", "wrapped", _PACKED),
    Effect("router_aux_loss_coef", 0.5, Context(model="experts"), ("aux_loss",)),
    Effect("shuffle_dataset", True, _PAIRS),
    Effect("truncation_mode", "keep_end", _CUT),
]
# One rank has no others to average with.
OF_SFT_ON_TWO_RANKS = Effect("average_tokens_across_devices", False, _TEXTS.having({"workers": {"nodes": 2}}))

# Every group teaches something, so that packing leaves none out of a metric's mean.
_PROMPTS = [row | {"useful": True} for row in parity.ROWS]


def _examples(form):
    """They fill 4 micro-batches and a part of a fifth."""
    for at, line in enumerate(SUMS.read_text().splitlines()[:18]):
        prompt, answer = (row := json.loads(line))["prompt"], f"{row['solution']}{' so' * (at % 5)}"
        asked, answered = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": answer}]
        forms = {
            "pairs": {"prompt": asked, "completion": answered},
            "chats": {"messages": asked + answered},
            "texts": {"text": f"{prompt} {answer}"},
        }
        yield forms[form]


def _train_sft(folder, model_dir, context):
    folder.mkdir(exist_ok=True)
    data = folder / f"rows-{os.environ.get('RANK')}" / "rows.jsonl"
    data.parent.mkdir()
    own = {
        "dataset": {
            "path": str(write_rows(data, _examples(context.data))),
            "promptColumn": None,
            "completionColumn": None,
        },
        "training": {
            "maxSteps": 1,
            "learningRate": 0.3,
            "perDeviceBatchSize": 4,
            "gradientAccumulationSteps": 2,
        },
        "checkpoints": {"every": 100},
        "trainerArgs": {"optim": "sgd"},
    }
    return train_manifest(folder / "ours", merged(sft_manifest(model_dir, **own), {"spec": context.spec}))


def _compare_sft(folder, model_dir, context):
    ours = _train_sft(folder, model_dir, context)
    settings = {
        "max_steps": 1,
        "learning_rate": 0.3,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "bf16": False,
        "logging_steps": 1,
    }
    config = SFTConfig(folder, use_cpu=True, save_strategy="no", report_to=[], **settings | context.arguments)
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    tokenizer.chat_template = context.spec.get("model", {}).get("chatTemplate", tokenizer.chat_template)
    examples = datasets.Dataset.from_list(list(_examples(context.data)))
    trainer = SFTTrainer(str(model_dir), config, None, examples, None, tokenizer)
    trainer.train()
    difference = apart(ours, trainer.model.state_dict(), weights_of(model_dir))
    return difference, metrics_of(folder / "ours"), trainer.state.log_history[:-1]


def apart(first, second, start):
    """The distance between two models' weights, relative to how far the second has moved."""
    gap, moved = (
        torch.cat([(second[name] - other[name]).flatten() for name in start]).norm()
        for other in (first, start)
    )
    return float(gap / moved)


def _policy_spec(context):
    """The parity harness bounds a packed pass, which is refused where there is none."""
    return context.spec | (
        {"update": {"packed": False, "maxTokens": None}} if "update" in context.spec else {}
    )


def train(kind, folder, model_dir, context):
    """Trains in `folder / "ours"`."""
    if kind == "SFTRun":
        _train_sft(folder, model_dir, context)
    else:
        parity.train_recorded(folder, model_dir, _policy_spec(context), _PROMPTS)


def compare(kind, folder, model_dir, context):
    """Trains as `train` does, and then with stock TRL. Returns what `parity.compare` does."""
    if kind == "SFTRun":
        return _compare_sft(folder, model_dir, context)
    rewards = [letters, letter_share] if "rewards" in context.spec else letters
    return parity.compare(folder, model_dir, _policy_spec(context), context.arguments, _PROMPTS, rewards)


def outcome(folder):
    """The last weights and the metrics of a run that `train` or `compare` has made."""
    return weights_of(max(folder.glob("ours/exports/step-*"))), metrics_of(folder / "ours")


def main(folder, model_dir):
    torch.distributed.destroy_process_group = lambda: None  # the next run needs it
    effect, folder, model_dir = OF_SFT_ON_TWO_RANKS, Path(folder), Path(model_dir)
    train("SFTRun", folder / "without", model_dir, effect.context)
    difference, _, _ = compare("SFTRun", folder / "with", model_dir, effect.changed)
    if os.environ["RANK"] == "0":
        (folder / "difference.json").write_text(json.dumps(difference))


if __name__ == "__main__":
    main(*sys.argv[1:])
