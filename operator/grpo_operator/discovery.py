"""Finds out what the watches cannot tell: which back ends are served, and what was deleted unseen."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Sequence

from grpo_api.envelope import Backend
from grpo_api.kinds import RESOURCES
from grpo_operator import naming
from grpo_operator.backends import WORKLOADS
from grpo_operator.cache import Cache, News
from grpo_operator.kinds import KINDS
from grpo_operator.kube_api import REQUEST_ERRORS, KubeApi

logger = logging.getLogger(__name__)

_DISCOVERY_SECONDS = 10
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


async def _is_served(api: KubeApi, backend: Backend) -> bool:
    kind = KINDS[backend]
    return any(each["name"] == kind.plural for each in (await api.get(kind.root) or {}).get("resources", ()))


async def served_backends(api: KubeApi) -> tuple[Backend, ...]:
    """Waits for the API server, if that is down."""
    while True:
        try:
            return tuple([backend for backend in WORKLOADS if await _is_served(api, backend)])
        except REQUEST_ERRORS as error:
            logger.warning("Cannot tell which back ends the cluster serves: %r", error)
        await asyncio.sleep(1)


async def until_backends_change(api: KubeApi, known: tuple[Backend, ...]) -> None:
    while (found := await served_backends(api)) == known:
        await asyncio.sleep(_DISCOVERY_SECONDS)
    logger.info("The cluster now serves %s. The operator starts again, to watch those.", ", ".join(found))


async def _uids(api: KubeApi, kind: str, namespace: str | None) -> AsyncIterator[str]:
    query = {"limit": "500", **({} if kind in RESOURCES else {"labelSelector": naming.UID_LABEL})}
    while True:
        page = await api.call("GET", KINDS[kind].path(namespace), query=query, accept=_METADATA_ONLY)
        for item in page["items"] or ():
            yield item["metadata"]["uid"]
        if not (more := page["metadata"].get("continue")):
            return
        query["continue"] = more


async def forget_the_gone(
    api: KubeApi, cache: Cache, kinds: Iterable[str], namespaces: Sequence[str], tell: Callable[[News], None]
) -> None:
    """A watch that has been away too long starts over with a list, which is silent on what is gone."""
    for kind in kinds:
        gone = cache.uids(kind)  # before the list, which may miss what is made during it
        try:
            for namespace in (namespaces or (None,)) if gone else ():
                async for uid in _uids(api, kind, namespace):
                    gone.discard(uid)
        except REQUEST_ERRORS as error:
            logger.warning("Cannot list %s: %r", KINDS[kind].plural, error)
            continue
        for news in cache.forget(gone):
            tell(news)
