"""The text of a turn: what the model is told, and how its reply is read."""

import re
from collections.abc import Sequence

from grpo_api.environments import Environment, Game

_THOUGHT_END = re.compile(r"</think>\s*<answer>")
_MARKERS = re.compile(r"</?think>|</?answer>|<\|im_start\|>|<\|im_end\|>")
ANSWER_END = "</answer>"


def opening_tag(rules: Environment) -> str:
    """Gives the tag that starts each reply, which is written for the model."""
    return "<think>" if rules.think else "<answer>"


def introduction(rules: Environment, game: Game, instruction: str, actions: Sequence[str] | None) -> str:
    # OpenEnv's holds the spec's, and adds the form of an action.
    instruction = instruction if game.name == "openenv" else game.instruction or instruction
    if game.is_one_question:
        return instruction
    most, names = rules.max_actions_per_turn, f"The actions are: {', '.join(actions)}. " if actions else ""
    each = "one" if most == 1 else f"up to {most}, separated by {rules.action_separator},"
    return f"{instruction}\n{names}You have {game.action_budget}, and give {each} in a turn."


def question(rules: Environment, game: Game, number: int, observation: str, actions_left: int) -> str:
    thought = "<think>your reasoning</think>" if rules.think else ""
    hint = f", in at most {game.length_hint} tokens" if game.length_hint else ""
    if game.is_one_question:
        return f"{observation}\n\nReply as {thought}<answer>your answer</answer>{hint}."
    form = f"{thought}<answer>your move</answer>"
    return f"Turn {number}. State:\n{observation}\nActions left: {actions_left}. Reply as {form}{hint}."


def takes_whole_answers(rules: Environment, game: Game) -> bool:
    """Whether an answer is one action even if it holds the separator, as a formula or a program may."""
    return game.is_one_question or (game.name == "openenv" and rules.max_actions_per_turn == 1)


def actions_in(reply: str, rules: Environment, *, is_whole: bool = False) -> list[str]:
    """Reads the actions of a reply, which starts with the opening tag. One not in the form has none."""
    start = len(opening_tag(rules))
    if rules.think:
        if (found := _THOUGHT_END.search(reply)) is None:
            return []
        start = found.end()
    answer, closed, _ = reply[start:].partition(ANSWER_END)
    text = _MARKERS.sub("", answer) if closed else ""
    items = [text] if is_whole else text.split(rules.action_separator)
    return list(filter(None, map(str.strip, items)))[: rules.max_actions_per_turn]
