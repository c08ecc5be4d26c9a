"""When a source's failures end a run."""

import pytest

from grpo_api.sources import SourceSpec
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.errors import EpisodesFailed, RewardError
from grpo_trainer.orchestrator.guards import Guard
from grpo_trainer.rewards.mishaps import Tally
from grpo_trainer.rewards.samples import Mark
from support.runs import make_spec

SPEC = make_spec(workflow={"name": "single_turn"}, episodes={"groups": 4}, algorithm={"generations": 2})
LOST = Episode("task", "tag", 0, 0, [], "Error", error="It raised.")


@pytest.mark.parametrize(("name", "episodes", "batches"), [("", 8, 3), ("major", 8, 3), ("minor", 2, 12)])
def test_source_must_lose_three_whole_batches_of_episodes(name, episodes, batches):
    guard = Guard(SourceSpec(name, 1, SPEC))
    for _ in range(batches - 1):
        guard.note([LOST] * episodes, [])
    with pytest.raises(EpisodesFailed, match="It raised"):
        guard.note([LOST] * episodes, [])


def tallies(graded, failed):
    return [
        Tally("mine", graded, failed=failed, last_failure=Mark(None, detail="It raised.") if failed else None)
    ]


def test_with_overlap_a_few_failures_between_batches_end_no_run_and_a_pause_hides_none():
    rollout, training = {"engine": "Sidecar", "overlap": True}, {"perDeviceBatchSize": 16}
    guard = Guard(SourceSpec("", 1, make_spec(rollout=rollout, training=training)))
    for graded, failed in [(48, 0), (2, 2), (2, 2), (2, 2), (26, 26), (0, 0), (0, 0), (0, 0)]:
        guard.note([], tallies(graded, failed))
    with pytest.raises(RewardError, match="It raised"):
        guard.note([], tallies(16, 16))
