"""One rank of a run. torchrun starts it, with the environment that the operator gave the pod."""

import logging
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import NoReturn

from grpo_api.contract import Env
from grpo_api.errors import InputError, Outage
from grpo_api.reports import Result
from grpo_trainer.core.errors import NodeCheckFailed, Terminated
from grpo_trainer.hub.waits import limit_waits
from grpo_trainer.runtime.failures import describe, write_result
from grpo_trainer.runtime.garbage_collection import frozen_imports
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.progress_server import serve
from grpo_trainer.runtime.progress_token import ensure_token
from grpo_trainer.runtime.redacted_output import redact_output
from grpo_trainer.runtime.watchdog import Watchdog


def main() -> None:
    redact_output()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("grpo_trainer").setLevel(logging.INFO)
    result_file = Path(os.environ[Env.RESULT_FILE])
    rank, reporter, stored = int(os.environ["RANK"]), None, None
    ending = threading.Lock()

    def fail(error: Exception) -> NoReturn:
        """Any thread may call it, and the first that does has the word."""
        with ending:
            is_plain = isinstance(error, InputError | Outage | Terminated | NodeCheckFailed)
            print(
                error if is_plain else "".join(traceback.format_exception(error)), file=sys.stderr, flush=True
            )
            report = reporter.report() if reporter and rank == 0 else None
            write_result(result_file, Result(failure=describe(error, rank), report=report))
            sys.stdout.flush()
            if stored:
                stored.leave_in_haste()
            # An orderly exit would wait for collectives that the other ranks never join.
            os._exit(1)

    try:
        pod = Pod.from_environment(os.environ)
        sys.path.extend(pod.reward_path)
        reporter = Reporter(pod.attempt, rank, stall_seconds=pod.run.spec.stalls.after_seconds)
        if stored := pod.stored:
            stored.tell_waits(reporter.waiting_for_storage)
        if rank == 0:
            token = ensure_token(pod.run_dir) if pod.world_size > 1 else None
            serve(reporter, pod.progress_address, pod.world_size, token)
        Watchdog(pod, reporter).start()
        # Imported late: it takes many seconds, during which the run should already report.
        with frozen_imports():
            from grpo_trainer.runtime.node_check import NodeCheck

            if pod.run.kind == "RetrieverRun":
                from grpo_trainer.retriever.train import train
            else:
                from grpo_trainer.train import train

        limit_waits()
        train(pod, reporter, NodeCheck.of(pod, os.environ, fail).around_joining)
        if stored:
            stored.leave()
    except Exception as error:
        fail(error)
    if reporter and rank == 0:
        write_result(result_file, Result(report=reporter.report()))


if __name__ == "__main__":
    main()
