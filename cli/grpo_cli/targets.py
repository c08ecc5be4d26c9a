"""The run that `status` and `logs` are asked about: a folder on this machine, or a name on a cluster."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from grpo_api.base import Json
from grpo_api.errors import InputError, Outage
from grpo_api.kinds import RESOURCES, plural

if TYPE_CHECKING:
    from grpo_operator.kube_api import KubeApi

TargetArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A folder, or a name on the cluster, such as NAME or sft/NAME.")
]
NamespaceOption = Annotated[
    str | None,
    typer.Option("--namespace", "-n", metavar="NAME", help="The run's namespace. Default: the context's."),
]
ContextOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="A context of the kubeconfig. Default: the current one.")
]


def _kinds(prefix: str) -> list[str]:
    """Those that kubectl would take it for. With no prefix, all."""
    return [k for k, model in RESOURCES.items() if prefix in ("", k.lower(), plural(k), model.short_name)]


def local_folder(target: str, namespace: str | None, context: str | None) -> Path | None:
    """None if the target names a run on a cluster."""
    path = Path(target)
    path = path.parent if path.name == "run.json" else path
    prefix, _, name = target.rpartition("/")
    is_name = re.fullmatch("[a-z0-9][-a-z0-9]*", name) and _kinds(prefix)
    return None if is_name and (namespace or context or not (path / "run.json").exists()) else path


@dataclass(frozen=True)
class ClusterRun:
    api: "KubeApi"
    namespace: str
    name: str

    async def get(self) -> Json:
        from grpo_operator.kinds import KINDS

        prefix, _, name = self.name.rpartition("/")
        found = [
            obj
            for kind in _kinds(prefix)
            if (obj := await self.api.get(KINDS[kind].path(self.namespace, name)))
        ]
        if len(found) > 1:
            choices = " or ".join(f"{obj['kind'].lower()}/{name}" for obj in found)
            raise InputError(f"{name}: several objects have this name. Write {choices}.")
        if not found:
            raise InputError(
                f"{self.name}: there is no such run in the namespace {self.namespace}, and no such "
                "folder here. `kubectl get grpo,sft,retriever,sweep -A` lists the cluster's runs."
            )
        return found[0]


def is_refusal(error: Exception) -> bool:
    """Whether the API server would answer another try in the same way."""
    from grpo_operator.kube_api import ApiError

    return isinstance(error, ApiError) and error.status < 500 and error.status != 429


@asynccontextmanager
async def on_cluster(name: str, namespace: str | None, context: str | None) -> AsyncIterator[ClusterRun]:
    from kubernetes.aio.config import ConfigException

    from grpo_operator.kube_api import REQUEST_ERRORS, connect, default_namespace

    try:
        async with connect(context) as api:
            yield ClusterRun(api, namespace or default_namespace(context), name)
    except ConfigException as error:
        raise InputError(
            f"{name}: this is no run's folder, and there is no kubeconfig to ask: {error}"
        ) from None
    except REQUEST_ERRORS as error:
        if is_refusal(error):
            raise InputError(f"{name}: the cluster refuses to show it: {error}") from None
        raise Outage(f"{name}: the cluster did not answer for it: {str(error) or 'timed out'}") from None
