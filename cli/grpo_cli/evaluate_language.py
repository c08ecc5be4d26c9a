"""`grpo eval` for a language model, or for completions that one has written."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from grpo_api.base import Json
from grpo_api.benchmarks import Benchmark, BenchmarkBase
from grpo_api.contract import Env
from grpo_api.environments import Game
from grpo_api.errors import InputError
from grpo_api.service_keys import key_refs, read_keys
from grpo_api.training import Model
from grpo_cli.graders import chosen_router, keys_from_shell, maths_workers

if TYPE_CHECKING:
    from grpo_trainer.benchmarks.job import Measure
    from grpo_trainer.benchmarks.subject import Subject

Work = Sequence[tuple[BenchmarkBase, "Measure"]]

_OPTIONS = {
    "name": "MODEL",
    "revision": "--revision",
    "dtype": "--dtype",
    "chatTemplate": "--chat-template",
    "trustRemoteCode": "--trust-remote-code",
}


class Engine(StrEnum):
    VLLM = "vllm"
    TRANSFORMERS = "transformers"


def _model(described: Json) -> Model:
    if described["name"] is None:
        raise InputError("MODEL: there is nothing to score. Name a model, or give --completions.")
    try:
        return Model.model_validate({name: value for name, value in described.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{_OPTIONS[str(first['loc'][0])]}: {first['msg']}.") from None


def _gpu_count(engine: Engine | None, asked: int | None) -> int:
    if engine is Engine.TRANSFORMERS:
        if asked:
            raise InputError(
                "--gpus: the transformers engine runs on the CPU. Remove --gpus, or use --engine vllm."
            )
        return 0
    import torch

    if (asked or 0) > (found := torch.cuda.device_count()):
        raise InputError(f"--gpus {asked}: this machine has {found}. Ask for fewer.")
    return found if asked is None else asked


def _subject(described: Json, engine: Engine | None, gpus: int | None) -> "Subject":
    from grpo_trainer.benchmarks.subject import Subject, gpu_names

    model = _model(described)
    devices = gpu_names(_gpu_count(engine, gpus), os.environ.get("CUDA_VISIBLE_DEVICES"))
    if not devices and model.dtype not in (None, "float32"):
        raise InputError("--dtype: with no GPU the model runs in float32. Remove it.")
    return Subject(model, "vllm" if devices or engine is Engine.VLLM else "transformers", devices)


def _is_users(game: Game) -> bool:
    """Whether the game imports a module that the user names."""
    return game.factory is not None or ":" in (game.id or "")


@contextlib.contextmanager
def _in_environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def _router_for(benchmarks: Sequence[Benchmark], url: str | None) -> Iterator[tuple[str | None, str | None]]:
    """Gives the router's address and token, and puts them where `open_session` looks for them.

    Nothing tells whether a user's environment opens sessions, so it gets a router wherever one can start.
    """
    games = [game for each in benchmarks if each.environment for game in each.environment.mix]
    runs_code, may_open_sessions = any(each.runs_code for each in benchmarks), any(map(_is_users, games))
    if games and (runs_code or may_open_sessions):
        url = url or os.environ.get(Env.SANDBOX_URL) or None
    with contextlib.ExitStack() as stack:
        token = None
        try:
            url, token = stack.enter_context(chosen_router(url, runs_code=runs_code or may_open_sessions))
        except InputError as error:
            if runs_code or not may_open_sessions:
                raise
            print(f"The environment can open no sandbox session, as {error}", file=sys.stderr)
        if games and url:
            stack.enter_context(_in_environment({Env.SANDBOX_URL: url, Env.SANDBOX_TOKEN: token or ""}))
        yield url, token


@contextlib.contextmanager
def prepared(
    benchmarks: Sequence[Benchmark],
    described: Json,
    engine: Engine | None,
    gpus: int | None,
    router: str | None,
) -> Iterator[Work]:
    """`described` has the fields of spec.model, with None for those that were not given."""
    from grpo_trainer.benchmarks import evaluation
    from grpo_trainer.benchmarks.marking import Graders
    from grpo_trainer.benchmarks.protocols import with_defaults

    subject = None
    if any(each.completions_path is None for each in benchmarks):
        subject = _subject(described, engine, gpus)
    else:
        given = {_OPTIONS[name]: value for name, value in described.items()}
        for option, value in (given | {"--engine": engine, "--gpus": gpus}).items():
            if value is not None:
                raise InputError(f"{option}: the completions are given, so no model runs. Remove it.")
    if any(each.environment or (each.reward and each.reward.function) for each in benchmarks):
        sys.path.append(str(Path.cwd()))
    with _router_for(benchmarks, router) as (url, token):
        keys = keys_from_shell([each.reward for each in benchmarks if each.reward])
        games = [game for each in benchmarks if each.environment for game in each.environment.mix]
        keys = {**keys, **read_keys(key_refs(games), os.environ)}
        graders = Graders(url, token, maths_workers=maths_workers(), service_keys=keys)
        filled = map(with_defaults, benchmarks)
        yield [(each, partial(evaluation.evaluate, each, subject, graders=graders)) for each in filled]
