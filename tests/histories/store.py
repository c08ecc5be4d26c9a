"""An API server as values, behind the operator's own client. Objects are replaced and never edited."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from functools import cache

from grpo_operator.kinds import KINDS
from grpo_operator.kube_api import ApiError, KubeApi

_KIND_OF = {kind.plural: name for name, kind in KINDS.items()}


def with_metadata(obj, **fields):
    return obj | {"metadata": obj["metadata"] | fields}


def labels_of(obj):
    return obj["metadata"].get("labels", {})


def is_over(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def is_deleting(obj):
    return "deletionTimestamp" in obj["metadata"]


class Store:
    def __init__(self, on_create):
        self.now, self._version, self._on_create = datetime(2026, 1, 1, tzinfo=UTC), 0, on_create
        self.objects = defaultdict(dict)
        """By kind and name."""
        self.events = defaultdict(list)
        """By kind: each version of each object, and whether it was its last."""

    def all(self, *kinds):
        return [obj for kind in kinds or list(self.objects) for obj in self.objects[kind].values()]

    def put(self, obj):
        self._version += 1
        obj = with_metadata(obj, resourceVersion=str(self._version))
        self.objects[obj["kind"]][obj["metadata"]["name"]] = obj
        self.events[obj["kind"]].append((obj, False))
        return obj

    def create(self, obj):
        if obj["metadata"]["name"] in self.objects[obj["kind"]]:
            raise ApiError(409, "exists")
        obj = with_metadata(
            obj, uid=f"uid-{self._version}", creationTimestamp=self.now.isoformat(), generation=1
        )
        self._on_create(obj)
        return self.put(obj)

    def delete(self, obj, grace=None):
        """A pod that runs stays until its kubelet says that it has ended. Its time can only be cut."""
        metadata = obj["metadata"]
        if obj["kind"] == "Pod" and grace != 0 and obj["status"]["phase"] == "Running":
            grace = 300 if grace is None else grace
            if grace < metadata.get("deletionGracePeriodSeconds", 10**6):
                deadline = (self.now + timedelta(seconds=grace)).isoformat()
                self.put(with_metadata(obj, deletionTimestamp=deadline, deletionGracePeriodSeconds=grace))
        else:
            del self.objects[obj["kind"]][metadata["name"]]
            self.events[obj["kind"]].append((obj, True))


@cache
def _address(path):
    plural, name, *_ = [*path.split("/namespaces/team/")[1].split("/"), ""]
    return _KIND_OF[plural], name


def _matches(obj, selector):
    for term in filter(None, selector.split(",")):
        key, _, value = term.partition("=")
        found = labels_of(obj).get(key.removesuffix("!"))
        if found == value if key.endswith("!") else found is None or (value and found != value):
            return False
    return True


class Api(KubeApi):
    """`before` and `after` each request, the world may move, or the connection may break."""

    def __init__(self, store, before, after):
        self._store, self._before, self._after = store, before, after

    async def _once(self, method, path, query=None, body=None, **_):
        self._before()
        reply = self._answer(method, *_address(path), query or {}, body)
        self._after()
        return reply

    def _answer(self, method, kind, name, query, body):
        store = self._store
        if method == "POST":
            return {} if kind == "Event" else store.create(body)
        if not name:
            items = [obj for obj in store.all(kind) if _matches(obj, query.get("labelSelector", ""))]
            return {"items": items, "metadata": {}}
        found = store.objects[kind].get(name)
        if method == "PATCH":
            return (
                store.put(found | body | {"metadata": found["metadata"] | body["metadata"]})
                if found
                else store.create(body)
            )
        if found is None:
            raise ApiError(404, "not found")
        if method == "PUT":
            if body["metadata"]["resourceVersion"] != found["metadata"]["resourceVersion"]:
                raise ApiError(409, "modified")
            return store.put(found | {"status": body["status"]})
        if method == "DELETE":
            if body["preconditions"]["uid"] != found["metadata"]["uid"]:
                raise ApiError(409, "another")
            store.delete(found, body.get("gracePeriodSeconds"))
        return found
