"""What a run keeps of each batch for people to read: samples, the table of completions, and traces."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.advantages import Credit
from grpo_trainer.episodes import traces
from grpo_trainer.orchestrator import sample_groups
from grpo_trainer.orchestrator.source import Shown
from grpo_trainer.orchestrator.supply import Member, PlayedGroup
from grpo_trainer.runtime.journal import Journal
from grpo_trainer.runtime.ranks import Ranks

logger = logging.getLogger(__name__)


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
        self,
        step: int,
        total_steps: int,
        used: Sequence[PlayedGroup],
        sources: Sequence[str],
        credits: Sequence[Credit | None],
    ) -> None:
        """Keeps a few groups. `sources` has the name of each group's, and `credits` are by episode."""
        chosen = sample_groups.choose([group.outlines for group in used], sources, credits)
        members = [member for group in used for member in group.members]
        shown = self._collect([(each.position, members[each.position].shown) for each in chosen])
        if self.journal:
            pairs = zip(shown, chosen, strict=True)
            graded = [(own.prompt, own.completion, {**own.rewards, **each.rewards}) for own, each in pairs]
            self.journal.sample(step, total_steps, graded, [each.facts for each in chosen])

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
