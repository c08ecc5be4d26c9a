"""The publish Job, with the environment that the operator gave its pod."""

import os
import sys
from pathlib import Path

from huggingface_hub import get_token

from grpo_api.contract import Env
from grpo_api.reports import PublishOrder, Result
from grpo_trainer.publishing.client import without_token
from grpo_trainer.publishing.publisher import publish
from grpo_trainer.runtime.failures import describe, write_result
from grpo_trainer.runtime.pod import read_run
from grpo_trainer.runtime.redacted_output import redact_output
from grpo_trainer.storage.objects.pod_stores import PodStores


def main() -> None:
    redact_output()
    env, token = os.environ, get_token()
    try:
        order = PublishOrder.model_validate_json(Path(env[Env.ORDER_FILE]).read_bytes())
        if stores := PodStores.of(env):
            stores.own.records.pull(lambda name: name in ("format.json", "versions.json"))
        fetch = stores.own.fetch_export if stores else None
        publication = publish(read_run(env), Path(env[Env.RUN_DIR]), order, token, fetch)
    except Exception as error:
        failure = describe(error, 0)
        message = without_token(failure.message, token)
        print(message, file=sys.stderr)
        write_result(
            Path(env[Env.RESULT_FILE]), Result(failure=failure.model_copy(update={"message": message}))
        )
        sys.exit(1)
    print(f"{publication.repo} has step {order.step} at {publication.revision}, commit {publication.commit}.")
    write_result(Path(env[Env.RESULT_FILE]), Result(publication=publication))


if __name__ == "__main__":
    main()
