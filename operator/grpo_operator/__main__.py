"""The operator's process."""

import asyncio
import gc
import logging
import os

from grpo_operator.handlers import operate
from grpo_operator.settings import Settings


def main() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("grpo_operator").setLevel(os.environ.get("GRPO_LOG_LEVEL", "INFO"))
    # By default a poll outlives two collections, so full ones come often, and each stops every pass.
    gc.set_threshold(50_000)
    asyncio.run(operate(Settings.from_environment(os.environ)))


if __name__ == "__main__":
    main()
