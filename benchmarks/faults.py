"""A seeded campaign of faults against two runs on the test cluster. It fails if anything is lost.

tests/cluster/bin/with-cluster.sh .venv/bin/python benchmarks/faults.py [--seed 0] [--faults 200]

The baseline is the pause between two steps while there is no fault.
"""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean, median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from campaign.pacing import STALL_SECONDS
from campaign.playing import Outcome, play
from campaign.schedule import KINDS, OF_JOBS, Kind, schedule
from cluster import harness
from grpo_api.envelope import Restarts
from grpo_api.lifecycle import Stalls
from grpo_trainer.runtime.save_clock import interval_seconds
from support.tiny_model import write_tiny_model

_BETWEEN_FAULTS = 4 * 3600
_TOGETHER, _NONE = "several at once", "no fault"


def _label(outcome: Outcome) -> str:
    """The faults of Jobs are left out: they strike later, and never touch training."""
    if outcome.round is None:
        return _NONE
    names = [kind.name for kind in outcome.round.kinds if kind not in OF_JOBS]
    return _TOGETHER if len(names) > 1 else next(iter(names), _NONE)


def modelled_goodput(kind: Kind, pause: float, start_up: float, held: float) -> float:
    """With the default settings, and one such fault in 4 hours.

    `start_up` is added to each restart, and each save holds training for `held`.
    """
    interval, lost = interval_seconds(held, 0), pause
    if kind.loses_steps:
        lost += interval / 2 + Restarts().backoff_seconds
    if kind.loses_steps or kind.part == "learner":
        lost += start_up
    if kind.name == "rank frozen":
        lost += Stalls().after_seconds - STALL_SECONDS
    return (1 - lost / _BETWEEN_FAULTS) * (1 - held / interval)


def report(outcomes: list[Outcome]) -> None:
    pauses, handovers = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    struck = Counter(kind for outcome in outcomes if outcome.round for kind in outcome.round.kinds)
    for outcome in outcomes:
        pauses[_label(outcome)].append(outcome.pause_seconds)
        if outcome.handover_seconds is not None and _label(outcome) != _TOGETHER:
            handovers[_label(outcome)].append(outcome.handover_seconds)
    print("Struck:", ", ".join(f"{kind.name} {struck[kind]}" for kind in (*KINDS, *OF_JOBS)))
    for what, found in (("training pauses", pauses), ("another replica acts after", handovers)):
        for label in filter(found.__contains__, (_NONE, *(kind.name for kind in KINDS), _TOGETHER)):
            seconds = found[label]
            print(f"{label} ({len(seconds)}): {what} {median(seconds):.1f} s, at most {max(seconds):.1f} s")
    measured = {kind: median(pauses[kind.name]) for kind in KINDS if kind.name in pauses}
    for start_up, held in ((0, 0.1), (300, 2)) if measured else ():
        shares = {kind: modelled_goodput(kind, pause, start_up, held) for kind, pause in measured.items()}
        mixed = fmean(shares.values(), [struck[kind] for kind in shares])
        of_learner = ", ".join(f"{k.name} {share:.1%}" for k, share in shares.items() if k.part == "learner")
        print(
            f"Model, with {start_up} s more a start and {held} s a save: this mix {mixed:.1%}, {of_learner}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="grpo-faults-"))
    rounds = schedule(arguments.seed, arguments.faults)
    harness.make_namespace(harness.SYSTEM)
    harness.install()
    team = harness.Team(folder, write_tiny_model(folder / "model"))

    def tell(outcome: Outcome) -> None:
        names = " + ".join(kind.name for kind in outcome.round.kinds)
        number = rounds.index(outcome.round) + 1
        print(f"{number} of {len(rounds)}: {names}: {outcome.pause_seconds:.1f} s", flush=True)

    try:
        outcomes, statuses = play(team, rounds, tell)
    except AssertionError as error:
        print(team.describe())
        error.add_note(f"To replay it: --seed {arguments.seed} --faults {arguments.faults}")
        raise
    report(outcomes)
    for name, status in statuses.items():
        counts = f"{status['progress']['step']} steps, {status['restarts']} restarts"
        print(
            f"{name}: {counts}, {len(status['checkpoints'])} entries in status.checkpoints. Nothing is lost."
        )
    harness.kubectl("delete", "namespace", team.name)


if __name__ == "__main__":
    main()
