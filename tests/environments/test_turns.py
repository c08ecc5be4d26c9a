"""Episodes of an environment, with a policy that follows a script."""

import threading
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from episodes import own
from episodes.players import Script, play_jobs, play_puzzle
from grpo_api.environments import Environment, Game
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.environments import turns
from grpo_trainer.environments.playing import puzzle_job
from grpo_trainer.episodes.chat import Chat
from support.local import eventually

CORRIDOR = Game(name="custom", factory="episodes.own:Corridor", max_actions=5)
CHATML = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ opened }}{% endif %}"
)


def walk(tokenizer, *answers, **rules):
    replies = [f"{answer}</answer>" for answer in answers]
    return play_puzzle(
        tokenizer, replies, **{"mix": [CORRIDOR], "think": False, "max_turns": len(answers)} | rules
    )


@pytest.mark.parametrize(
    ("reply", "actions"),
    [
        ("<think>a\nb</think>\n <answer> Up || Down\n</answer>", ["Up", "Down"]),
        ("<think>a</think><answer>Up||||Down||Left</answer><answer>Right</answer>", ["Up", "Down"]),
        ("<think><answer>Left</answer></think><answer><think>Up<|im_end|></answer>", ["Up"]),
        ("<think>a</think> so <answer>Up</answer>", []),
        ("<think>a</think><answer>Up", []),
        ("<think>a <answer>Up</answer>", []),
    ],
)
def test_reply_gives_the_actions_of_its_first_whole_answer(reply, actions):
    assert turns.actions_in(reply, Environment(mix=[CORRIDOR], max_actions_per_turn=2)) == actions


@settings(derandomize=True, max_examples=100)
@given(st.lists(st.sampled_from(["<think>", "</think>", "<answer>", "</answer>", "||", " ", "Up", "\n"])))
def test_any_reply_gives_at_most_the_allowed_clean_actions(parts):
    found = turns.actions_in("<think>" + "".join(parts), Environment(mix=[CORRIDOR], max_actions_per_turn=2))
    assert len(found) <= 2
    assert all(action == action.strip() != "" and "<" not in action for action in found)


def test_rewards_add_up_and_only_unknown_or_missing_actions_are_penalised(tokenizer):
    closed = len(own.CLOSED)
    episode, prompts = walk(
        tokenizer, "left", "Jump||RIGHT", "", "Right||Right||Jump", "unused", max_actions_per_turn=2
    )
    assert [step.reward for step in episode.steps] == pytest.approx([0, 0.9, -0.1, 2])
    assert (episode.reward, episode.ending, episode.is_success) == (pytest.approx(2.8), "Done", True)
    assert episode.metrics == {"actions": 4, "valid_actions": 0.75, "effective_actions": 0.5}
    # The model sees the environment's reward alone, and a turn with no action uses none of the budget.
    assert "Reward: 1\n\nTurn 3. State:\nAt 1\nActions left: 3." in prompts[-1]
    assert "Reward: 0\n\nTurn 4. State:\nAt 1\nActions left: 3." in prompts[-1]
    assert len(own.CLOSED) == closed + 1


def test_running_out_of_actions_or_turns_is_a_failure(tokenizer):
    short, _ = walk(tokenizer, "Left||Left||Left", "Right||Right||Right", "x", max_actions_per_turn=3)
    slow, _ = walk(tokenizer, "Right", "Right")
    assert [(each.ending, each.is_success, each.reward) for each in (short, slow)] == [
        ("MaxActions", False, 2),
        ("MaxTurns", False, 2),
    ]


def test_window_keeps_the_latest_states_renumbered_and_loses_no_reward(tokenizer):
    episode, prompts = walk(tokenizer, "Right", "Right", "Right", context_turns=2)
    assert ("Turn 1. State:\nAt 1" in prompts[2], "At 0" in prompts[2], "Walk." in prompts[2]) == (
        True,
        False,
        True,
    )
    assert ([step.continues for step in episode.steps], episode.reward) == ([False, True, False], 3)


def test_oldest_turns_go_until_the_prompt_fits(tokenizer):
    _, whole = walk(tokenizer, "Right", "Right", "Right")
    episode, prompts = walk(tokenizer, "Right", "Right", "Right", max_prompt_tokens=len(whole[1]))
    assert ([prompt.count("State:") for prompt in prompts], episode.reward) == ([1, 2, 2], 3)
    hopeless, _ = walk(tokenizer, "Right", max_prompt_tokens=10)
    assert (hopeless.ending, hopeless.reward) == ("PromptTooLong", None)


@pytest.mark.parametrize(("think", "opened"), [(True, ""), (False, ""), (True, "<think>\n")])
def test_prompt_built_from_tokens_is_what_the_template_gives(think, opened, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", CHATML.replace("{{ opened }}", opened))
    replies = ["hm</think><answer>Right</answer>" if think else "Right</answer>"] * 3
    episode, prompts = play_puzzle(tokenizer, replies, mix=[CORRIDOR], think=think)
    start, messages = opened or ("<think>" if think else "<answer>"), []
    for step in episode.steps:
        messages += [*step.messages, {"role": "assistant", "content": start + replies[0]}]
    whole = tokenizer.apply_chat_template(messages[:-1], tokenize=False) + f"<assistant>{start}"
    assert (prompts[-1], episode.is_success) == (whole, True)


def test_template_that_drops_earlier_replies_is_refused(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", "{{ messages[-1].content }}")
    with pytest.raises(RunFailure, match="leaves out the model's earlier replies"):
        Chat(tokenizer, None).bridge([5], [{"role": "user", "content": "x"}])


def test_episode_that_raises_blocks_or_spins_costs_itself_alone(tokenizer):
    rules = Environment(mix=[Game(name="custom", factory="episodes.own:Troubled")], think=False, first_seed=0)
    jobs = [puzzle_job(rules, number, Chat(tokenizer, None)) for number in range(6)]
    played = play_jobs(jobs, Script(tokenizer, lambda _: "Right</answer>"), timeout_seconds=2, tries=2)
    own.RELEASE.set()
    assert [(each.ending, each.reward, each.tries) for each in played] == [
        ("Done", 3, 1),
        ("Error", 0, 2),
        ("TimedOut", 0, 1),
        ("TimedOut", 0, 1),
        ("Error", 0, 2),
        ("Done", 3, 1),
    ]
    assert ("KeyError: 'the door is locked'" in played[1].error, "own.py, line" in played[1].error) == (
        True,
        True,
    )
    assert "must be finite" in played[4].error
    eventually(lambda: not any(thread.name == "episode" for thread in threading.enumerate()), seconds=30)


def test_actions_that_differ_only_in_case_stay_apart(tokenizer):
    episode, _ = walk(tokenizer, "Right", "RIGHT", mix=[Game(name="custom", factory="episodes.own:Cased")])
    assert [step.reward for step in episode.steps] == [1, 0]


def test_instruction_is_that_of_the_puzzle(tokenizer):
    _, prompts = walk(
        tokenizer, "Right", mix=[Game(name="custom", factory="episodes.own:Briefed")], first_seed=7
    )
    assert "Walk corridor 7." in prompts[0]


def test_turn_ends_once_where_the_template_puts_a_space_before_the_end_token(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", CHATML.replace("<eos>", " <eos>"))
    _, prompts = walk(tokenizer, "Right", "Right")
    assert "Right</answer><eos>\n<user>Reward" in prompts[1]


@pytest.mark.parametrize("name", ["rubiks_cube", "sokoban", "frozen_lake"])
def test_built_in_environment_plays_the_same_on_a_shared_loop_as_in_threads(name, tokenizer):
    rules, chat = Environment(mix=[Game(name=name)], think=False, max_turns=3), Chat(tokenizer, None)
    jobs = [puzzle_job(rules, number, chat) for number in range(3)]
    script = Script(tokenizer, lambda prompt: f"{'U' if 'cube' in prompt else 'Down'}</answer>")
    shared = play_jobs([replace(job, play=None) for job in jobs], script)
    threads = play_jobs([replace(job, play_on_shared_loop=None) for job in jobs], script)
    assert [replace(each, seconds=0) for each in shared] == [replace(each, seconds=0) for each in threads]
    assert all(each.metrics["actions"] for each in shared)


def test_environment_of_a_user_may_run_an_event_loop_of_its_own(tokenizer):
    episode, _ = walk(tokenizer, "Right", mix=[Game(name="custom", factory="episodes.own:Remote")])
    assert (episode.error, episode.reward) == (None, 1)
