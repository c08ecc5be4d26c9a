"""The objects of one attempt."""

from functools import partial

from grpo_api.base import Json
from grpo_api.envelope import Backend
from grpo_api.run import Run
from grpo_operator import naming
from grpo_operator.backends import WORKLOADS
from grpo_operator.resources import pool, runtime, trainer
from grpo_operator.settings import Settings


def attempt_objects(run: Run, attempt: int, backend: Backend, settings: Settings) -> list[Json]:
    """The workload comes last."""
    spec = runtime.config_map(run, naming.attempt_name(run, attempt), naming.labels(run, "trainer", attempt))
    chosen = WORKLOADS[backend]
    *others, workload = chosen.build(
        run, attempt, partial(trainer.pod_template, run, attempt, settings, chosen.place)
    )
    if pool.of(run):
        workload = pool.Terms.of_new_attempt(run, settings).put_on(workload)
    return [naming.stamped(run, obj) for obj in (spec, *others, workload)]


def pool_deployment(run: Run, attempt: int, backend: Backend, terms: pool.Terms, settings: Settings) -> Json:
    return pool.deployment(run, attempt, WORKLOADS[backend].leader_host(run, attempt), terms, settings)
