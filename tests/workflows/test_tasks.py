"""Loading a workflow, what its task gives it, and what it may return."""

import numpy as np
import pytest

from episodes.own import ask
from episodes.players import Script, play_jobs, sequences_of
from grpo_trainer.core.episode import Verdict
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.episodes.play import Job
from grpo_trainer.workflows import Outcome
from rewards.harness import ADD, SUMS, closed_port, fenced
from support.runs import make_spec
from workflows.inputs import HI, OWN


def test_reply_that_the_sandbox_cannot_run_loses_its_other_rewards_too(play):
    rows = [{"prompt": "Add.", "verification_info": SUMS, "reply": fenced(ADD)}]
    workflow = {"name": "custom", "function": "episodes.own:programming"}
    with closed_port() as url:
        (episode,), _ = play(
            workflow, rows=rows, rewards=[{"name": "code"}, {"name": "format"}], url=url, share=1
        )
    assert (episode.ending, episode.reward) == ("Done", None)


def test_seed_of_a_task_fits_numpy(play):
    async def flow(task):
        await ask(task, HI)
        return np.random.RandomState(task.seed).rand()

    (episode,), _ = play(flow)
    assert episode.error is None


@pytest.mark.parametrize(
    ("workflow", "said"),
    [
        ({"function": "nowhere:flow"}, "cannot be imported: ModuleNotFoundError"),
        ({"function": "episodes.own:not_async"}, "is not an async function"),
        ({"options": {"depth": 2}}, "unexpected keyword argument 'depth'"),
    ],
)
def test_function_that_cannot_be_called_is_refused_at_the_start(workflow, said, play):
    with pytest.raises(RunFailure, match=said):
        play(OWN | workflow)


def test_call_that_ends_after_the_steps_were_rewarded_is_no_step(tokenizer):
    def rewarded_too_soon(episode):
        trajectory = episode.trajectory("agent")
        for reward in (1, None):
            trajectory.add(HI, episode.sample(trajectory, [5]).result(), "").reward = reward
        trajectory.reward = 1
        return Verdict("Done")

    batch = play_jobs([Job("task", "tag", rewarded_too_soon)], Script(tokenizer, lambda _: "Yes"))
    spec = make_spec(workflow=OWN, episodes={"advantages": {"credit": "PerStep", "method": "Identity"}})
    assert [set(row.advantages) for row in sequences_of(batch, spec)] == [{1}]


def test_earlier_reply_is_graded_with_its_own_tokens(play):
    async def flow(task):
        replies = [await ask(task, [{"role": "user", "content": text}]) for text in ("long", "short")]
        return {task: [await task.grade(reply) for reply in replies]}

    rewards = [{"name": "soft_overlong_punishment", "maxTokens": 20, "rampTokens": 10}]
    (episode,), _ = play(flow, lambda prompt: "x" * (14 if "long" in prompt else 1), rewards=rewards)
    assert [step.reward for step in episode.steps] == [-0.5, 0]


def test_reply_that_cannot_be_judged_is_not_trained_on_and_is_no_failure(play):
    async def flow(task):
        writer, editor = task.trajectory("writer"), task.trajectory("editor")
        await ask(writer, HI)
        await ask(editor, HI)
        return {writer: None, editor: task.row["reward"]}

    episodes, _ = play(flow, rows=[{"reward": 1}, {"reward": None}], tries=2)
    assert [(each.ending, each.tries, [t.role for t in each.rewarded]) for each in episodes] == [
        ("Done", 1, ["editor"]),
        ("Done", 1, []),
    ]


@pytest.mark.parametrize("name", ["reward", "success", "steps"])
def test_metric_of_a_workflow_cannot_mix_with_one_of_ours(name, play):
    async def flow(task):
        await ask(task, HI)
        return Outcome(1, metrics={name: 100})

    (episode,), _ = play(flow)
    assert f"the metric {name} is reported for every episode" in episode.error
