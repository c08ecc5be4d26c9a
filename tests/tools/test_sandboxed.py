"""`python` and `shell`, against a real router."""

import pytest

from support.families import written
from support.router import running_router, wait_until
from tools.inputs import FAMILY, PYTHON, RIGHT, SHELL, answers_of, call


def test_an_episode_keeps_its_variables_and_files_and_the_next_has_none(play, router):
    first = call("python", code="x = 6 * 7\n_ = open('x.txt', 'w').write(str(x))")
    look = written(FAMILY, ("python", {"code": "x"}), ("shell", {"command": "cat x.txt"}))
    kept = play([PYTHON, SHELL], first, look, RIGHT, url=router.url)
    assert answers_of(kept) == [("(no output)", None), ("42", None), ("42", None)]
    (cell, cell_error), (command, command_error) = answers_of(
        play([PYTHON, SHELL], look, RIGHT, url=router.url)
    )
    assert (cell_error, command_error) == ("Failed", "Failed")
    assert cell.endswith("NameError: name 'x' is not defined")
    assert command.endswith("No such file or directory\n[Exit status 1.]")
    wait_until(lambda: router.metric("sessions") == 0)


@pytest.mark.slow
def test_what_the_model_does_to_its_session_is_its_own_doing(play, router):
    cells = ["while True: pass", "import os; os._exit(9)", 7, "print(42)"]
    replies = (call("python", code=cell) for cell in cells)
    episode = play([PYTHON], *replies, "Lost.", url=router.url, toolUse={"timeoutSeconds": 1})
    assert [error for _, error in answers_of(episode)] == ["TimedOut", "Failed", "BadArguments", None]
    assert (episode.reward, episode.is_judged) == (0, True)


def test_an_episode_that_calls_nothing_needs_no_session(play):
    assert play([PYTHON], RIGHT, url="http://127.0.0.1:9").reward == 1


@pytest.mark.slow
def test_a_router_that_is_killed_mid_episode_gives_no_reward(play):
    with running_router() as doomed:

        def kill_and_call(_):
            doomed.process.kill()
            doomed.process.wait()
            return call("python", code="x")

        episode = play([PYTHON], call("python", code="x = 42"), kill_and_call, "Lost.", url=doomed.url)
    assert (episode.blame, episode.reward) == ("service", None)
