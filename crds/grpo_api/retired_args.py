"""The keys of `trainerArgs` that the trainer no longer acts on.

They stay in the schema, since a stored run that does not parse is never planned again. So `validation.parse`
lets them pass, and they are refused only where a run or a sweep is made, or where a change adds one.
"""

import json
from dataclasses import dataclass

from grpo_api.base import ApiModel, Problem, TransitionRule

MADE_BY_A_SWEEP = "run-of-a-stored-sweep-"
"""As a run's `generateName`, this lets a stored sweep go on making runs that have a retired key.

A rule can read no label and no owner. The API server makes no other use of the field if there is a name.
"""

RETIRED_OPTIMIZERS = (
    *("adalomo", "lomo", "adamw_torch_npu_fused", "adamw_torch_xla"),
    *("apollo_adamw", "apollo_adamw_layerwise"),
    *("galore_adafactor", "galore_adamw", "galore_adamw_8bit"),
    *("galore_adafactor_layerwise", "galore_adamw_layerwise", "galore_adamw_8bit_layerwise"),
    *("schedule_free_adamw", "schedule_free_radam", "schedule_free_sgd"),
)


@dataclass(frozen=True)
class Retired:
    key: str
    reason: str
    """Words that follow "since"."""
    harmless: bool | None = None
    """The default of a switch. Any other key is harmless when it is empty."""
    choices: tuple[str, ...] = ()
    """If there are any, only these values are retired."""

    def applies_to(self, arguments: ApiModel) -> bool:
        value = getattr(arguments, self.key, None)
        if self.choices:
            return value in self.choices
        return bool(value) if self.harmless is None else value not in (None, self.harmless)

    def cel(self, path: str) -> str:
        """The same as `applies_to`, for a key that is set."""
        if self.choices:
            return f"{path} in {list(self.choices)}"
        return f"size(dyn({path})) > 0" if self.harmless is None else f"{path} != {json.dumps(self.harmless)}"

    @property
    def message(self) -> str:
        if self.choices:
            return f"this choice is retired, since {self.reason}; choose another, or remove it to use AdamW"
        return f"is retired, since {self.reason}; remove it"


_OWN_BATCHING = "the Transformers engine batches requests by itself"
RETIRED = {
    each.key: each
    for each in (
        Retired("accelerator_config", "the trainer sets up Accelerate and deals out the batches by itself"),
        Retired("cache_implementation", "the Transformers engine keeps a cache of its own"),
        Retired("debug", "the trainer checks for numbers that are not finite by itself"),
        Retired("ds3_gather_for_generation", "ZeRO3 always gathers the weights to generate", harmless=True),
        Retired("ignore_data_skip", "a run always resumes at its place in the data", harmless=False),
        Retired("label_names", "the trainer makes the labels by itself"),
        Retired("optim", "it needs a training loop or hardware of its own", choices=RETIRED_OPTIMIZERS),
        Retired("optim_target_modules", "only retired optimisers read it"),
        Retired("restore_callback_states_from_checkpoint", "the trainer has no callbacks", harmless=False),
        Retired("skip_memory_metrics", "the trainer does not run Transformers' memory probes", harmless=True),
        Retired("transformers_continuous_batching_config", _OWN_BATCHING),
        Retired("use_transformers_continuous_batching", _OWN_BATCHING, harmless=False),
    )
}


def retired_in(spec: ApiModel) -> list[Retired]:
    """Lists what a run's spec has of them."""
    arguments = getattr(spec, "trainer_args", None)
    return [each for each in RETIRED.values() if arguments is not None and each.applies_to(arguments)]


def newly_retired(spec: ApiModel, stored: ApiModel | None = None) -> list[Problem]:
    """Lists what `rules_of_retired` refuse, for a run that has no API server."""
    kept = retired_in(stored) if stored else []
    return [
        Problem(f"spec.trainerArgs.{each.key}", each.message) for each in retired_in(spec) if each not in kept
    ]


def rules_of_retired(
    model: type[ApiModel], spec: str = "spec", *, sweeps_make_it: bool = False
) -> list[TransitionRule]:
    """Makes the rules for an object whose `trainerArgs`, of this model, are below the path `spec`."""

    def rule(retired: Retired) -> TransitionRule:
        path = f"{spec}.trainerArgs.{retired.key}"
        # Kubernetes 1.29 drops `optionalOldSelf`, and then refuses a CRD that calls `oldSelf.hasValue()`.
        # `.?` compiles either way, so there the rule is merely not checked on create.
        old = f"oldSelf.?{path.replace('.', '.?')}"
        is_kept = f"({old}.hasValue() && {retired.cel(f'{old}.value()')})"
        allowed = [f"!has(self.{path})", f"!({retired.cel(f'self.{path}')})", is_kept]
        if sweeps_make_it:
            allowed.append(f"self.metadata.?generateName.orValue('') == '{MADE_BY_A_SWEEP}'")
        return TransitionRule(cel=" || ".join(allowed), message=retired.message, field=path, on_create=True)

    return [rule(each) for each in RETIRED.values() if each.key in model.model_fields]
