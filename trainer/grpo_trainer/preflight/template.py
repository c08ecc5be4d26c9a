"""Whether the chat template, the tokenizer and the prompts let the model earn the format rewards."""

import re
from collections.abc import Sequence
from typing import Any

import regex

from grpo_api.preflight import Check
from grpo_api.rewards import Reward
from grpo_api.spec import GRPORunSpec
from grpo_trainer.data.prompts import Messages, render
from grpo_trainer.preflight.answers import has_answers
from grpo_trainer.preflight.verdicts import passed, verdict, warning
from grpo_trainer.rewards.layout import PATTERN_SECONDS, TAGS
from grpo_trainer.rewards.thinking import opens_thinking

_TAG = re.compile(r"(?<!\?P)(?<!\?)</?[A-Za-z_]\w*>")  # not the name of a group
_SHAPING = ("repetition_penalty", "soft_overlong_punishment")


def rendered(spec: GRPORunSpec, tokenizer: Any, chats: Sequence[Messages]) -> list[str]:
    arguments = {**(spec.model.chat_template_args or {}), "add_generation_prompt": True}
    return render(tokenizer, chats, **arguments)


def _tags(reward: Reward) -> Sequence[str]:
    if reward.pattern:
        return list(dict.fromkeys(_TAG.findall(reward.pattern.replace("\\/", "/"))))
    return TAGS if reward.name in ("format", "tag_count", "code_format") else ()


def _is_stripped(tag: str, tokenizer: Any) -> bool:
    ids = tokenizer.encode(tag, add_special_tokens=False)
    return tag in tokenizer.decode(ids) and tag not in tokenizer.decode(ids, skip_special_tokens=True)


def _labels(rewards: Sequence[Reward]) -> str:
    return ", ".join(reward.label for reward in rewards)


def _unearnable(reason: str, message: str, lost: Sequence[Reward], rewards: Sequence[Reward]) -> Check:
    """An error only if no reward is left to learn from."""
    is_hopeless = all(reward in lost or reward.name in _SHAPING for reward in rewards)
    return verdict("template", "Error" if is_hopeless else "Warning", reason, message)


def _check_decoding(rewards: Sequence[Reward], tokenizer: Any, *, is_opened: bool) -> list[Check]:
    def needs(reward: Reward) -> list[str]:
        # The answer is looked for after the thinking, and an opening tag of the template's is put back.
        tags = [*_tags(reward), *["</think>"] * (is_opened and has_answers(reward))]
        return [tag for tag in tags if not (is_opened and tag == "<think>") and _is_stripped(tag, tokenizer)]

    if not (hit := [reward for reward in rewards if needs(reward)]):
        return []
    tags = ", ".join(dict.fromkeys(tag for reward in hit for tag in needs(reward)))
    message = (
        f"The tokenizer drops {tags} in decoding, as special tokens, so {_labels(hit)} will never see them. "
        'Use a copy of the model with "special": false for them in tokenizer.json and tokenizer_config.json.'
    )
    lost = [reward for reward in hit if reward.name != "tag_count" and not reward.pattern]
    return [_unearnable("TagsStripped", message, lost, rewards)]


def _check_patterns(rewards: Sequence[Reward]) -> list[Check]:
    def may_start_so(pattern: str) -> bool:
        return bool(regex.fullmatch(pattern, "<think>", regex.DOTALL, partial=True, timeout=PATTERN_SECONDS))

    if not (lost := [reward for reward in rewards if reward.pattern and not may_start_so(reward.pattern)]):
        return []
    message = (
        f"The chat template opens <think>, so the pattern of {_labels(lost)} is matched against text that "
        "starts with that tag, and never matches. Start the pattern with <think>.*</think>\\s*."
    )
    return [_unearnable("PatternNeverMatches", message, lost, rewards)]


def _check_asking(spec: GRPORunSpec, rewards: Sequence[Reward], prompts: Sequence[str]) -> list[Check]:
    thinkers = [reward for reward in rewards if "<think>" in _tags(reward)]
    if thinkers and all(re.search(r"<think>\s*</think>\s*\Z", prompt) for prompt in prompts):
        message = (
            f"The chat template closes the thinking before the model starts, but {_labels(thinkers)} wants "
            "<think> in the completion. Check enable_thinking in spec.model.chatTemplateArgs."
        )
        return [warning("template", "ThinkingClosed", message)]
    if spec.model.from_run:  # that run may have taught the format
        return []
    tags = dict.fromkeys(tag for reward in rewards for tag in _tags(reward) if "/" not in tag)
    if not (unasked := [tag for tag in tags if not any(tag in prompt for prompt in prompts)]):
        return []
    wanting = [reward for reward in rewards if set(_tags(reward)) & set(unasked)]
    message = (
        f"None of {len(prompts)} sampled prompts mentions {' or '.join(unasked)}, which {_labels(wanting)} "
        "pays for. A model that never writes the tags cannot learn to. Ask for them in "
        "spec.dataset.systemPrompt."
    )
    return [warning("template", "FormatNotAsked", message)]


def _check_rendering(spec: GRPORunSpec, tokenizer: Any, chats: Sequence[Messages]) -> list[Check]:
    found, marker, fix = [], "Zqxj", "Check spec.model.chatTemplate."
    marked = [turn | {"content": f"{marker}{turn['role']}"} for turn in chats[0]]
    text = rendered(spec, tokenizer, [marked])[0].lower()
    for role in ("system", "user"):
        if any(turn["role"] == role for turn in marked) and f"{marker}{role}".lower() not in text:
            message = f"The chat template leaves out the {role} message, so the model never sees it. {fix}"
            found.append(warning("template", "MessageDropped", message))
    return found


def check_template(spec: GRPORunSpec, tokenizer: Any, chats: Sequence[Messages]) -> list[Check]:
    """`chats` are a sample of the prompts."""
    prompts, rewards = rendered(spec, tokenizer, chats), [reward for reward in spec.rewards if reward.weight]
    is_opened = all(map(opens_thinking, prompts))
    found = [
        *_check_rendering(spec, tokenizer, chats),
        *_check_decoding(rewards, tokenizer, is_opened=is_opened),
        *(_check_patterns(rewards) if is_opened else ()),
        *_check_asking(spec, rewards, prompts),
    ]
    opened = " It opens <think>, which the built-in rewards allow for." * is_opened
    return found or [passed("template", f"The chat template suits the rewards.{opened}")]
