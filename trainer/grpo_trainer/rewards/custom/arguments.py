"""The arguments of a user's function, by the conventions of TRL and of verl."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Self

from grpo_api.rewards import Reward
from grpo_trainer.core.errors import RewardError
from grpo_trainer.data.cells import unpacked
from grpo_trainer.rewards.custom.protocol import Call, Signature
from grpo_trainer.rewards.samples import Sample

GOLD_COLUMNS = ("reward_model.ground_truth", "ground_truth", "solution", "answer")
LOGGERS = ("log_metric", "log_extra")

_NOT_PASSED_AS_COLUMNS = {"prompt", "completion", "prompts", "completions", "completion_ids"}


def name_of(reward: Reward) -> str:
    return f"reward {reward.label} ({reward.function})"


def is_for_verl(signature: Signature) -> bool:
    named = set(signature.parameters)
    return bool(named & {"solution_str", "solution_strs"}) and not named & {"completions", "completion_ids"}


def check_parameters(reward: Reward, signature: Signature) -> None:
    """Refuses a parameter of the manifest that this kind of function would never see."""
    if reward.column and not is_for_verl(signature):
        raise RewardError(
            f"{name_of(reward)}: `column` is the ground_truth of a function with verl's signature, but this "
            "one has no parameter solution_str. Remove `column`: each column is passed under its own name."
        )
    if reward.input and is_for_verl(signature):
        raise RewardError(
            f"{name_of(reward)}: a function with verl's signature always gets text. Remove `input`."
        )


def _ground_truth(reward: Reward, row: Mapping[str, Any]) -> Any:
    columns = [reward.column] if reward.column else GOLD_COLUMNS
    return next((row[column] for column in columns if column in row), None)


def _extra_info(row: Mapping[str, Any]) -> Any:
    info = unpacked(row.get("extra_info"))
    return {} if info is None else info


def _verl_lists(reward: Reward, signature: Signature, samples: Sequence[Sample]) -> dict[str, list[Any]]:
    lists: dict[str, list[Any]] = {
        "data_source": [sample.row.get("data_source") for sample in samples],
        "solution_str": [sample.completion for sample in samples],
        "ground_truth": [_ground_truth(reward, sample.row) for sample in samples],
        "extra_info": [_extra_info(sample.row) for sample in samples],
    }
    # verl's batch manager passes lists, under the names in the plural.
    suffix = "" if "solution_str" in signature.parameters else "s"
    return {name + suffix: items for name, items in lists.items()}


def _trl_lists(reward: Reward, signature: Signature, samples: Sequence[Sample]) -> dict[str, list[Any]]:
    def earlier(sample: Sample) -> Sequence[Mapping[str, Any]]:
        """Most functions take the first message for the answer, and would punish every call of a tool."""
        return sample.earlier if reward.input == "Conversation" else ()

    columns = {name for sample in samples for name in sample.row}
    # A row also answers to a name in another letter case.
    columns |= {name for name in signature.parameters if any(name in sample.row for sample in samples)}
    return {
        **{
            name: [each.row.get(name) for each in samples]
            for name in sorted(columns - _NOT_PASSED_AS_COLUMNS)
        },
        "prompts": [[dict(message) for message in sample.prompt] for sample in samples],
        "completions": [
            [*earlier(each), {"role": "assistant", "content": each.completion}] for each in samples
        ],
        "completion_ids": [list(sample.completion_ids) for sample in samples],
    }


def _prompt_as_text(sample: Sample) -> str:
    if sample.prompt_text is not None:
        return sample.prompt_text
    return next((str(each["content"]) for each in reversed(sample.prompt) if each["role"] == "user"), "")


@dataclass(frozen=True)
class Arguments:
    """What a function gets for some completions. `call` has prompts and completions as chat messages."""

    samples: Sequence[Sample]
    call: Call

    @classmethod
    def of(
        cls, reward: Reward, signature: Signature, samples: Sequence[Sample], extra: Mapping[str, Any]
    ) -> Self:
        # The state's own class would make the functions' process import Transformers and torch.
        state = SimpleNamespace(**vars(extra["trainer_state"])) if extra.get("trainer_state") else None
        if is_for_verl(signature):
            lists, others = _verl_lists(reward, signature, samples), {}
        else:
            lists, others = _trl_lists(reward, signature, samples), {**extra, "trainer_state": state}
        if missing := [name for name in signature.required if name not in {*lists, *others}]:
            raise RewardError(
                f"{name_of(reward)} cannot be called: nothing is called {missing[0]!r}. It can be given the "
                f"keywords {', '.join(sorted({*lists, *others}))}. Name those that it needs, or add that "
                "column to the data."
            )
        taken = {
            name for name in (*lists, *others) if signature.takes_any_keyword or name in signature.parameters
        }
        call = Call(
            function=reward.function or "",
            lists={name: items for name, items in lists.items() if name in taken and name not in others},
            size=len(samples),
            shared={name: value for name, value in others.items() if name in taken and name not in LOGGERS},
            loggers=tuple(name for name in others if name in taken and name in LOGGERS),
            is_one_at_a_time="solution_str" in lists and is_for_verl(signature),
            seed=_seed(state.global_step, samples) if state else None,
        )
        return cls(samples, call)

    def at(self, positions: Sequence[int]) -> Self:
        lists = {name: [items[at] for at in positions] for name, items in self.call.lists.items()}
        call = replace(self.call, lists=lists, size=len(positions))
        return replace(self, samples=[self.samples[at] for at in positions], call=call)

    @property
    def could_be_text(self) -> bool:
        """Whether TRL would pass strings, and the function would notice."""
        has_chats = any(sample.prompt and sample.prompt_text is None for sample in self.samples)
        return not has_chats and not self.call.lists.keys().isdisjoint(("prompts", "completions"))

    @property
    def call_with_text(self) -> Call:
        texts = {
            "prompts": list(map(_prompt_as_text, self.samples)),
            "completions": [sample.completion for sample in self.samples],
        }
        return replace(self.call, lists={name: texts.get(name, old) for name, old in self.call.lists.items()})


def _seed(step: int, samples: Sequence[Sample]) -> int:
    return zlib.crc32(json.dumps([step, *(sample.completion for sample in samples)]).encode())
