"""The benchmark Job, with the environment that the operator gave its pod."""

import argparse
import logging
import os
import sys
import traceback
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from grpo_api.benchmarks import Score
from grpo_api.contract import Env
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.reports import Result
from grpo_api.retriever import RetrieverRunSpec
from grpo_api.service_keys import read_keys
from grpo_trainer.benchmarks.job import score_step
from grpo_trainer.benchmarks.marking import Graders
from grpo_trainer.benchmarks.subject import gpu_names
from grpo_trainer.runtime.failures import describe, write_result
from grpo_trainer.runtime.pod import code_path, read_run
from grpo_trainer.runtime.redacted_output import redact_output
from grpo_trainer.storage.objects.pod_stores import PodStores


def _score(arguments: argparse.Namespace, env: Mapping[str, str]) -> Score:
    spec = read_run(env).spec
    if isinstance(spec, RetrieverRunSpec):
        from grpo_trainer.retriever import job

        return job.score_step(
            spec,
            Path(env[Env.RUN_DIR]),
            label=arguments.benchmark,
            step=arguments.step,
            on_gpu=arguments.gpus > 0,
            sidecar_port=int(env[Env.SIDECAR_PORT]) if Env.SIDECAR_PORT in env else None,
            reader_key=env.get(Env.READER_KEY),
        )
    assert isinstance(spec, LanguageRunSpec)
    return score_step(
        spec,
        Path(env[Env.RUN_DIR]),
        label=arguments.benchmark,
        step=arguments.step,
        devices=gpu_names(arguments.gpus, env.get("CUDA_VISIBLE_DEVICES")),
        graders=Graders(
            sandbox_url=env.get(Env.SANDBOX_URL),
            sandbox_token=env.get(Env.SANDBOX_TOKEN),
            max_wait_seconds=arguments.sandbox_wait_seconds,
            service_keys=read_keys(spec.service_keys, env),
        ),
    )


def main() -> None:
    redact_output()
    parser = argparse.ArgumentParser(prog="python -m grpo_trainer.benchmarks", description=__doc__)
    parser.add_argument("--benchmark", required=True, help="the label of an item of spec.benchmarks")
    parser.add_argument("--step", type=int, required=True, help="0 is the starting model")
    parser.add_argument("--gpus", type=int, default=0, help="0 generates on the CPU")
    parser.add_argument(
        "--sandbox-wait-seconds", type=float, default=300, help="how long to wait for a sandbox that is down"
    )
    arguments, env = parser.parse_args(), os.environ
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("grpo_trainer").setLevel(logging.INFO)
    result_file = Path(env[Env.RESULT_FILE])
    try:
        sys.path.extend(code_path(env))
        stores = PodStores.of(env)
        with stores.benchmarking(arguments.benchmark, arguments.step) if stores else nullcontext():
            score = _score(arguments, env)
    except Exception as error:
        failure = describe(error, 0)
        print(traceback.format_exc() if failure.reason == "Crashed" else error, file=sys.stderr, flush=True)
        write_result(result_file, Result(failure=failure))
        sys.exit(1)
    write_result(result_file, Result(score=score))


if __name__ == "__main__":
    main()
