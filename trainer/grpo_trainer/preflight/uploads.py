"""An estimate of what a run will upload to the Hub."""

from grpo_api.preflight import Check
from grpo_api.run_spec import RunSpec
from grpo_trainer.preflight.steps import count_saves
from grpo_trainer.preflight.verdicts import passed, warning

_GB = 10**9
_FREE_PRIVATE_BYTES = 100 * _GB
_A_LONG_RUN = 10**6


def _gigabytes(count: int) -> str:
    """In the Hub's unit."""
    return f"{count / _GB:,.1f} GB" if count >= _GB / 10 else f"{count / 10**6:,.1f} MB"


def check_uploads(spec: RunSpec, export_bytes: int, total_steps: int | None) -> list[Check]:
    """Warns if the run will upload more than a free account holds.

    It says nothing of a run that does not publish. The final revision shares its files with the last step's.
    """
    if spec.hub.repo is None:
        return []
    # A percentage gives the number of saves even where the data could not be read.
    total = total_steps or (_A_LONG_RUN if isinstance(spec.checkpoints.every, str) else 1)
    saves = count_saves(spec, total)
    fewest = min(saves, 2 if spec.benchmarks else 1)
    models = saves if spec.hub.publish == "All" else fewest
    summary = (
        f"The run uploads about {_gigabytes(models * export_bytes)}: {models:,} x {_gigabytes(export_bytes)}."
    )
    if models * export_bytes <= _FREE_PRIVATE_BYTES:
        return [passed("hub", summary)]
    limit = f"A free account has {_gigabytes(_FREE_PRIVATE_BYTES)} for all its private repositories"
    limit += "." if spec.hub.private else ", and no promise of room for public ones."
    fix = "Check that the owner has the storage."
    if fewest < models:
        fix = (
            f"Set spec.hub.publish to BestAndLast ({_gigabytes(fewest * export_bytes)}), raise "
            "spec.checkpoints.every, or check that the owner has the storage."
        )
    return [warning("hub", "LargeUpload", f"{summary} {limit} {fix}")]
