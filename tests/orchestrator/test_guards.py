"""When a source's failures end a run."""

import pytest

from grpo_api.sources import SourceSpec
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.errors import EpisodesFailed
from grpo_trainer.orchestrator.guards import Guard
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
