"""The tidy Job: removes the exports that are no longer needed, and reports all that there have been."""

import argparse
import os
import sys
from pathlib import Path

from grpo_api.contract import Env
from grpo_api.formats import NewerFormat
from grpo_api.reports import Inventory, Result
from grpo_api.series import pack
from grpo_trainer.storage.export_shelf import ExportShelf


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m grpo_trainer.tidy", description=__doc__)
    parser.add_argument("--through", type=int, required=True, help="remove exports up to this step")
    parser.add_argument("--spare", type=int, nargs="*", default=[], help="but not these")
    arguments, shelf = parser.parse_args(), ExportShelf(Path(os.environ[Env.RUN_DIR]))
    result_file = Path(os.environ[Env.RESULT_FILE])
    try:
        shelf.check_formats()
    except NewerFormat as error:
        result_file.write_bytes(Result.refusing(error).encode())
        sys.exit(str(error))
    exported = pack(shelf.ever())
    shelf.prune(arguments.through, arguments.spare)
    inventory = Inventory(exported=exported, removed_through=arguments.through, spared=arguments.spare)
    result_file.write_bytes(Result(inventory=inventory).encode())


if __name__ == "__main__":
    main()
