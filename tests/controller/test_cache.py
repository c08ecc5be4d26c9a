"""The cache, the Lease and the client, against an API server on loopback."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio import client

from grpo_operator import discovery, naming
from grpo_operator.cache import Cache
from grpo_operator.cluster import Key, Outdated
from grpo_operator.kube import KubeCluster
from grpo_operator.kube_api import ApiError, KubeApi

KEY = Key("team", "demo")


def obj(kind, name, uid, version=1, namespace="team", **labels):
    metadata = {"name": name, "namespace": namespace, "uid": uid, "resourceVersion": str(version)}
    return {"kind": kind, "metadata": metadata | {"labels": labels}}


def child(uid, of="run", **fields):
    return obj("ConfigMap", uid, uid, **fields, **{naming.UID_LABEL: of})


def cache_with(*objects):
    cache = Cache()
    for each in (obj("GRPORun", "demo", "run"), *objects):
        cache.note(each, is_deleted=False)
    return cache


@asynccontextmanager
async def serving(handler):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    async with TestServer(app) as server:
        host = str(server.make_url("")).rstrip("/")
        async with client.ApiClient(client.Configuration(host=host)) as api_client:
            yield KubeApi(api_client)


def test_label_in_another_namespace_makes_no_child():
    cache = cache_with(child("mine"), child("theirs", namespace="other"))
    assert [each.uid for each in cache.children("team", "run")] == ["mine"]


def test_child_whose_label_changes_leaves_its_run():
    cache = cache_with(child("mine"))
    assert cache.note(child("mine", of="another"), is_deleted=False).keys == [KEY]
    assert cache.children("team", "run") == []


def test_late_answer_to_a_write_neither_outdates_a_run_nor_brings_it_back():
    cache = cache_with(obj("GRPORun", "demo", "run", 5))
    cache.keep_newer(obj("GRPORun", "demo", "run", 4))
    assert cache.stored(KEY)["metadata"]["resourceVersion"] == "5"
    cache.note(obj("GRPORun", "demo", "run", 6), is_deleted=True)
    cache.keep_newer(obj("GRPORun", "demo", "run", 5))
    assert cache.stored(KEY) is None


@pytest.mark.parametrize(
    ("last_page", "left"), [(200, ["first", "second", "new"]), (410, ["first", "gone", "second", "new"])]
)
def test_only_a_whole_list_shows_what_is_gone(last_page, left):
    cache, told = cache_with(child("first"), child("gone"), child("second")), []

    async def pages(request):
        if "continue" not in request.query:
            cache.note(child("new"), is_deleted=False)
            return web.json_response({"items": [child("first")], "metadata": {"continue": "more"}})
        return web.json_response({"items": [child("second")], "metadata": {}}, status=last_page)

    async def main():
        async with serving(pages) as api:
            await discovery.forget_the_gone(api, cache, ["ConfigMap"], (), told.append)

    asyncio.run(main())
    assert [each.uid for each in cache.children("team", "run")] == left
    assert [news.keys for news in told] == [[KEY]] * (last_page == 200)


@pytest.mark.parametrize(("refusal", "requests"), [(429, 2), (500, 1)])
def test_only_a_throttled_request_is_sent_again(refusal, requests):
    seen = []

    async def once_refusing(request):
        seen.append(request.method)
        return web.json_response({}, status=200 if seen[1:] else refusal, headers={"Retry-After": "0"})

    async def main():
        async with serving(once_refusing) as api:
            return await asyncio.gather(api.call("POST", "/api/v1/things", body={}), return_exceptions=True)

    (result,) = asyncio.run(main())
    assert (len(seen), isinstance(result, ApiError)) == (requests, refusal == 500)


def test_replica_whose_lease_has_run_out_sends_no_write():
    seen = []

    async def record(request):
        seen.append(request.method)
        return web.json_response({})

    async def main():
        async with serving(record) as api:
            await KubeCluster(api, Cache(), ["Job"], lambda: 1).create(child("early"))
            await KubeCluster(api, Cache(), ["Job"], lambda: 0).create(child("late"))

    with pytest.raises(Outdated):
        asyncio.run(main())
    assert seen == ["POST"]
