"""Rewards for the length of a completion, and against repetition."""

import math
import re

from grpo_api.rewards import Reward

# Chinese and Japanese put no blanks between words, so each of their characters stands for one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def _given(value: float | None, default: float) -> float:
    return default if value is None else value


def length(characters: int, shortest: int, longest: int, *, correct: bool) -> float:
    """From 0.5 for the shortest of a group to -0.5 for the longest. A wrong answer gets at most 0."""
    if shortest == longest:
        return 0.0
    value = 0.5 - (characters - shortest) / (longest - shortest)
    return value if correct else min(0.0, value)


def cosine(reward: Reward, characters: int, *, correct: bool) -> float:
    if correct:
        short, long = _given(reward.max_value_correct, 1.0), _given(reward.min_value_correct, 0.5)
    else:
        short, long = _given(reward.min_value_wrong, -1.0), _given(reward.max_value_wrong, -0.5)
    progress = min(1.0, characters / (reward.max_characters or 1000))
    return long + (short - long) * (1 + math.cos(math.pi * progress)) / 2


def repetition_penalty(reward: Reward, text: str) -> float:
    size = reward.ngram_size or 3
    words = _WORD.findall(text.lower())
    total = len(words) - size + 1
    distinct = len({tuple(words[start : start + size]) for start in range(total)})
    if distinct >= total:
        return 0.0
    return _given(reward.max_penalty, -1.0) * (1 - distinct / total)


def soft_overlong_punishment(reward: Reward, tokens: int, max_completion_tokens: int) -> float:
    limit = reward.max_tokens or max_completion_tokens
    ramp = min(limit, _given(reward.ramp_tokens, limit // 4))
    if tokens > limit:
        return -1.0
    return 0.0 if tokens <= limit - ramp else (limit - ramp - tokens) / ramp
