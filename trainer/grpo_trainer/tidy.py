"""The tidy Job: removes the exports that are no longer needed, and reports all that there have been."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from grpo_api.contract import Env
from grpo_api.errors import InputError, Outage
from grpo_api.formats import NewerFormat
from grpo_api.reports import Inventory, Result
from grpo_api.series import pack
from grpo_trainer.runtime.failures import describe
from grpo_trainer.runtime.redacted_output import redact_output
from grpo_trainer.storage.export_shelf import ExportShelf
from grpo_trainer.storage.objects.pod_stores import PodStores


def _prune(env: Mapping[str, str], through: int, spared: Sequence[int]) -> list[int]:
    """Returns every step that was ever exported."""
    if stores := PodStores.of(env):
        return stores.own.prune_exports(through, spared).exported
    shelf = ExportShelf(Path(env[Env.RUN_DIR]))
    shelf.check_formats()
    exported = shelf.ever()
    shelf.prune(through, spared)
    return exported


def main() -> None:
    redact_output()
    parser = argparse.ArgumentParser(prog="python -m grpo_trainer.tidy", description=__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--through", type=int, help="remove exports up to this step")
    what.add_argument(
        "--everything", action="store_true", help="remove a deleted run's folder from its store"
    )
    parser.add_argument("--spare", type=int, nargs="*", default=[], help="but not these")
    arguments, env = parser.parse_args(), os.environ
    result_file = Path(env[Env.RESULT_FILE])
    try:
        if arguments.everything:
            store = PodStores(env, wait_seconds=None).own
            print(f"Deleted {store.erase()} objects below {store.bucket.url}.")
            return
        exported = pack(_prune(env, arguments.through, arguments.spare))
    except (InputError, Outage) as error:
        result = (
            Result.refusing(error) if isinstance(error, NewerFormat) else Result(failure=describe(error, 0))
        )
        result_file.write_bytes(result.encode())
        sys.exit(str(error))
    inventory = Inventory(exported=exported, removed_through=arguments.through, spared=arguments.spare)
    result_file.write_bytes(Result(inventory=inventory).encode())


if __name__ == "__main__":
    main()
