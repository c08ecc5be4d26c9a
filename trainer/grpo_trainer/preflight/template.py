"""Whether the chat template, the tokenizer and the prompts let the model earn the format rewards."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import regex

from grpo_api.preflight import Check
from grpo_api.rewards import Reward
from grpo_api.spec import GRPORunSpec
from grpo_trainer.data.markers import TAG
from grpo_trainer.data.prompts import Messages, Prompt
from grpo_trainer.data.template import Template, TemplateFailure
from grpo_trainer.preflight.answers import has_answers
from grpo_trainer.preflight.layouts import LAYOUT_REWARDS
from grpo_trainer.preflight.verdicts import passed, verdict, warning
from grpo_trainer.rewards.layout import PATTERN_SECONDS, TAGS
from grpo_trainer.storage.model_files import end_tokens

_TAG = re.compile(r"(?<!\?P)(?<!\?)</?[A-Za-z_]\w*>")  # not the name of a group
_SHAPING = ("repetition_penalty", "soft_overlong_punishment")
_SYSTEM_PROMPT_UNUSED = (
    "Prompts that are already in the chat template's form are used as they are, so the model never sees the "
    "system prompt. Write it into them, or remove spec.dataset.systemPrompt."
)


def _tags(reward: Reward) -> Sequence[str]:
    if reward.pattern:
        return list(dict.fromkeys(_TAG.findall(reward.pattern.replace("\\/", "/"))))
    return TAGS if reward.name in LAYOUT_REWARDS else ()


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
        tags = list(_tags(reward))
        if is_opened and has_answers(reward):
            tags.append("</think>")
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


def _check_rendering(template: Template, prompts: Sequence[Prompt]) -> list[Check]:
    """Takes each part out of a prompt that has it, to see whether the model would notice."""
    missed: dict[str, tuple[str, str]] = {}
    found: list[Check] = []
    for prompt in prompts:
        messages, tools = prompt.messages, prompt.tools
        text = template.text(messages, tools)
        if rendered := template.rendered_question(messages):
            if rendered[0] and messages[0]["content"] not in text:
                found = [warning("template", "MessageDropped", _SYSTEM_PROMPT_UNUSED)]
            continue
        if tools and text == _changed(template, messages, None):
            missed["tools"] = "ToolsDropped", "the column 'tools'"
        for role in ("system", "user", "tool"):
            marked = [each | {"content": "Zqxj"} if each["role"] == role else each for each in messages]
            if marked != messages and text == _changed(template, marked, tools):
                missed[role] = "MessageDropped", f"the {role} message"
        no_calls = [{key: value for key, value in each.items() if key != "tool_calls"} for each in messages]
        if no_calls != messages and text == _changed(template, no_calls, tools):
            missed["calls"] = "ToolsDropped", "the assistant's tool call"
    fix = "Give one that shows it in spec.model.chatTemplate."
    return found + [
        warning("template", reason, f"The chat template leaves out {part}, so the model never sees it. {fix}")
        for reason, part in missed.values()
    ]


def _changed(template: Template, messages: Messages, tools: Any) -> str | None:
    try:
        return template.text(messages, tools)
    except TemplateFailure:
        return None


def stop_tokens(own: str | None, tokenizer: Any, folder: Path) -> list[str]:
    """The tokens that end generation: `own`, which is the tokenizer's, and those of the model."""
    of_the_model = (tokenizer.decode([each]) for each in end_tokens(folder))
    return list(dict.fromkeys(filter(None, [own, *of_the_model])))


def _check_ending(template: Template, folder: Path) -> list[Check]:
    """A template that ends an answer with plain text has no token that the model could have learned."""
    tokenizer, ending = template.tokenizer, template.markers.answer_end
    stops = stop_tokens(tokenizer.eos_token, tokenizer, folder)
    has_token = TAG.search(ending) or any(token in ending for token in tokenizer.all_special_tokens)
    if not has_token or any(stop in ending for stop in stops):
        return []
    message = (
        f"The chat template ends an answer with {ending[-40:]!r}, but generation stops at "
        f"{' or '.join(stops) or 'no token'}, so completions may run on to their limit. End an answer with "
        "such a token in spec.model.chatTemplate, or add the template's to eos_token_id in the model's "
        "generation_config.json."
    )
    return [warning("template", "NoStopToken", message)]


def opens_thinking(template: Template, prompt: Prompt) -> bool:
    return template.reply_start_in(template.text(prompt.messages, prompt.tools)).opens_thinking


def check_template(
    spec: GRPORunSpec, template: Template, prompts: Sequence[Prompt], folder: Path
) -> list[Check]:
    """Checks the chat template on a sample of the prompts. `folder` is the model's."""
    rewards = [reward for reward in spec.rewards if reward.weight]
    is_opened = all(opens_thinking(template, prompt) for prompt in prompts)
    found = [
        *_check_rendering(template, prompts),
        *_check_ending(template, folder),
        *_check_decoding(rewards, template.tokenizer, is_opened=is_opened),
        *(_check_patterns(rewards) if is_opened else ()),
        *_check_asking(spec, rewards, [template.text(prompt.messages, prompt.tools) for prompt in prompts]),
    ]
    notes = " It opens <think>, which the built-in rewards allow for." if is_opened else ""
    if count := sum(template.rendered_question(prompt.messages) is not None for prompt in prompts):
        notes += (
            f" {count} of {len(prompts)} sampled prompts are already in its form, and are used as they are."
        )
    return found or [passed("template", f"The chat template suits the rewards.{notes}")]
