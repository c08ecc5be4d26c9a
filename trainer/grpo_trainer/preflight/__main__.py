"""The preflight Jobs, with the environment that the operator gave their pods."""

import argparse
import os
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from huggingface_hub import get_token

from grpo_api.contract import Env
from grpo_api.errors import Outage
from grpo_api.formats import NewerFormat
from grpo_api.preflight import Check
from grpo_api.reports import Failure, Result
from grpo_api.service_keys import read_keys
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.preflight.hub import check_hub
from grpo_trainer.preflight.memo import Memo
from grpo_trainer.preflight.surroundings import Surroundings
from grpo_trainer.preflight.verdicts import is_transient, line, verdict
from grpo_trainer.runtime.failures import describe, write_result
from grpo_trainer.runtime.garbage_collection import frozen_imports
from grpo_trainer.runtime.pod import code_path, read_run
from grpo_trainer.runtime.redacted_output import redact_output
from grpo_trainer.storage.objects.pod_stores import PodStores
from grpo_trainer.storage.objects.probe import probe


def _check_store(env: Mapping[str, str], *, has_started: bool) -> list[Check]:
    """Tries the run's object storage, if it has any, and fetches from it what the other checks read."""
    try:
        if stores := PodStores.of(env):
            probe(stores.own.bucket)
            if not has_started:
                stores.outline_resumed()
            stores.fetch_model(with_weights=False)
    except RunFailure as error:
        return [verdict("disk", "Error", error.reason, str(error))]
    return []


def _bears_on_layout(check: Check) -> bool:
    return check.name in ("parallelism", "memory") or (check.name, check.level) == ("model", "Error")


def _check_run(env: Mapping[str, str], arguments: argparse.Namespace) -> tuple[list[Check], int | None]:
    """Returns the checks, and the size of the weights if a volume must be sized for them."""
    if errors := _check_store(env, has_started=arguments.layout):
        return errors, None
    # It imports Transformers, and with it torch, which takes seconds that the Hub's Job need not spend.
    with frozen_imports():
        from grpo_trainer.preflight.inspector import inspect
        from grpo_trainer.preflight.language import model_bytes

    sys.path.extend(code_path(env))
    spec, memo = read_run(env).spec, Memo()
    surroundings = Surroundings(
        run_dir=None if arguments.no_volume else Path(env[Env.RUN_DIR]),
        cache_dir=Path(env["HF_HUB_CACHE"]) if env.get("HF_HUB_CACHE") else None,
        resume_dir=Path(env[Env.RESUME_DIR]) if env.get(Env.RESUME_DIR) else None,
        sandbox_url=env.get(Env.SANDBOX_URL),
        sandbox_token=env.get(Env.SANDBOX_TOKEN),
        sandbox_wait_seconds=arguments.sandbox_wait_seconds,
        reader_key=env.get(Env.READER_KEY),
        service_keys=read_keys(spec.service_keys, env),
    )
    checks = inspect(spec, surroundings, memo)
    if arguments.layout:  # all else has passed before, and the run has pinned its inputs since
        return [check for check in checks if _bears_on_layout(check)], None
    will_train = all(check.level != "Error" for check in checks)
    if will_train and isinstance(spec, GRPORunSpec) and spec.engine in ("Sidecar", "Pool"):
        return checks, model_bytes(spec, surroundings, memo)
    return checks, None


def outcome(checks: list[Check], model_bytes: int | None = None) -> Result:
    """Turns the checks into the Job's result.

    That is a failure, which the operator retries, only if no error would outlast the retry.
    """
    errors = [check for check in checks if check.level == "Error"]
    if not errors or not all(map(is_transient, errors)):
        return Result(checks=checks, model_bytes=model_bytes)
    reason, message = errors[0].reason, errors[0].message
    return Result(
        failure=Failure(reason=reason, message=message, is_retryable=True, rank=0, time=datetime.now(UTC))
    )


def main() -> None:
    redact_output()
    parser = argparse.ArgumentParser(prog="python -m grpo_trainer.preflight", description=__doc__)
    parser.add_argument("--hub", action="store_true", help="check access to spec.hub.repo, and nothing else")
    parser.add_argument("--layout", action="store_true", help="report only on the layout, for a resized run")
    parser.add_argument("--no-volume", action="store_true", help="the run's folder is not on its volume")
    parser.add_argument(
        "--sandbox-wait-seconds", type=float, default=120, help="how long to wait for a sandbox that is down"
    )
    arguments, env = parser.parse_args(), os.environ
    try:
        if arguments.hub:
            checks, size = check_hub(read_run(env), get_token()), None
        else:
            checks, size = _check_run(env, arguments)
    except NewerFormat as error:
        write_result(Path(env[Env.RESULT_FILE]), Result.refusing(error))
        sys.exit(str(error))
    except Outage as error:
        write_result(Path(env[Env.RESULT_FILE]), Result(failure=describe(error, 0)))
        sys.exit(str(error))
    print(*map(line, checks), sep="\n", flush=True)
    result = outcome(checks, size)
    write_result(Path(env[Env.RESULT_FILE]), result)
    sys.exit(1 if result.failure else 0)


if __name__ == "__main__":
    main()
