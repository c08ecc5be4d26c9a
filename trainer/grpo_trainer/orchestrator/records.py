"""What a run keeps of each batch for people to read: samples, the table of completions, and traces."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_api.spec import GRPORunSpec
from grpo_trainer.episodes import traces
from grpo_trainer.orchestrator.source import Shown
from grpo_trainer.orchestrator.supply import Member
from grpo_trainer.runtime.journal import Journal
from grpo_trainer.runtime.ranks import Ranks

logger = logging.getLogger(__name__)

_SAMPLES = 2


def _table(step: int, rows: Sequence[tuple[Shown, str, float]]) -> Any:
    """In TRL's columns. A column holds one type, so messages stand only where every row has them."""
    import pandas

    has_messages = all(shown.messages is not None for shown, _, _ in rows)
    return pandas.DataFrame(
        {
            "step": step,
            **({"source": source} if source else {}),
            "prompt": shown.messages if has_messages else shown.prompt,
            "completion": [{"role": "assistant", "content": shown.completion}]
            if has_messages
            else shown.completion,
            **{label: math.nan if value is None else value for label, value in shown.rewards.items()},
            **shown.columns,
            "advantage": advantage,
        }
        for shown, source, advantage in rows
    )


@dataclass(frozen=True)
class Records:
    """Every rank makes each call. Rank 0 writes, and is sent only what it is going to write."""

    spec: GRPORunSpec
    run_dir: Path
    ranks: Ranks
    journal: Journal | None

    def _collect(self, numbered: Sequence[tuple[int, Any]]) -> list[Any]:
        """Users' rewards can log any object, which travels as its text."""
        found = dict(self.ranks.send_to_first([pair for pair in numbered if pair[1]], unknown=str))
        return [found[number] for number in sorted(found)]

    def keep_samples(
        self, step: int, total_steps: int, used: Sequence[Member], sources: Sequence[str]
    ) -> None:
        """Keeps a few of each source. `sources` has the name of each member's."""
        judged = defaultdict(list)
        for at, member in enumerate(used):
            if member.outline.reward is not None:
                judged[sources[at]].append(at)
        chosen = sorted(at for own in judged.values() for at in own[:_SAMPLES])
        shown = self._collect([(at, used[at].shown) for at in chosen])
        if self.journal:
            graded = [(each.prompt, each.completion, each.rewards) for each in shown]
            self.journal.sample(step, total_steps, graded, [sources[at] for at in chosen])

    def keep_table(
        self, step: int, used: Sequence[Member], sources: Sequence[str], advantages: Sequence[float]
    ) -> None:
        if not self.spec.logging.completions:
            return
        shown = self._collect([(at, member.shown) for at, member in enumerate(used)])
        if self.journal is None:
            return
        table = _table(step, list(zip(shown, sources, advantages, strict=True)))
        arguments = self.spec.trainer_args
        (folder := self.run_dir / "completions").mkdir(exist_ok=True)
        table.to_parquet(folder / f"completions_{step:05d}.parquet")
        printed = 1 if arguments.num_completions_to_print is None else arguments.num_completions_to_print
        for each in shown[:printed]:
            logger.info(
                "Step %d: %r was answered %r: %s", step, each.prompt, each.completion, dict(each.rewards)
            )
        if self.spec.logging.wandb:
            import wandb

            if arguments.log_unique_prompts:
                table = table[~table["prompt"].astype(str).duplicated()]
            wandb.log({"completions": wandb.Table(dataframe=table), "train/global_step": step})

    def keep_traces(self, step: int, sampled: Sequence[Member]) -> None:
        if not (self.spec.has_episodes and self.spec.episodes.keep_traces):
            return
        episodes = self._collect([(at, member.whole) for at, member in enumerate(sampled)])
        if self.journal:
            try:
                traces.keep(self.run_dir, step, episodes, newest=self.spec.episodes.keep_traces)
            except OSError as error:
                logger.warning("The traces of step %d are not kept: %s", step, error)
