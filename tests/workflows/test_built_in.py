"""The workflows that a spec can name."""

import pytest

PUZZLE = {"nums": [3, 5, 2], "target": 13}


@pytest.mark.parametrize(
    ("verdict", "reward"), [("1", 1), (" 2 ", 0), ("0", 0), ("3", 0), ("-2", 0), ("one", 0)]
)
def test_judge_earns_what_its_choice_does_and_sees_no_reasoning(verdict, reward, play):
    answers = iter(["secret <answer>3+5*2</answer>", "secret <answer>3+5+2</answer>"])

    def reply(prompt):
        if "These answers" not in prompt:
            return next(answers)
        is_swapped = "1. 3+5+2" in prompt  # the solvers call at the same time
        return f"<answer>{ {'1': '2', ' 2 ': '1'}.get(verdict, verdict) if is_swapped else verdict }</answer>"

    (episode,), prompts = play({"name": "solver_judge"}, reply, [PUZZLE])
    earned = sorted((each.role, each.reward) for each in episode.trajectories)
    assert (earned, episode.is_success) == ([("judge", reward), ("solver", 0), ("solver", 1)], reward == 1)
    assert ("3, 5, 2" in prompts[0], "equals 13" in prompts[2], "secret" in prompts[2]) == (True, True, False)


def test_multi_turn_tries_again_until_right_or_out_of_turns_or_room(play):
    rows = [{"prompt": "easy"}, {"prompt": "hard"}, {"prompt": "hard" * 90}]

    def reply(prompt):
        return "yes" if "easy" in prompt and "Again" in prompt else "no"

    workflow = {"name": "multi_turn", "maxTurns": 4, "feedback": "Again, please"}
    episodes, _ = play(workflow, reply, rows, [{"name": "format", "pattern": "yes"}])
    assert [(each.ending, len(each.steps), each.reward, each.metrics) for each in episodes] == [
        ("Done", 2, 1, {"rewards/format": 1}),
        ("MaxTurns", 4, 0, {"rewards/format": 0}),
        ("PromptTooLong", 2, 0, {"rewards/format": 0}),
    ]
    assert [step.continues for step in episodes[1].steps] == [False, True, True, True]
