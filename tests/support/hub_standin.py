"""A stand-in for the Hugging Face Hub, with the routes that the real client uses for our calls."""

import asyncio
import base64
import contextlib
import hashlib
import json
import threading
import uuid
from dataclasses import dataclass, field

import yaml
from aiohttp import web

WRITE_TOKEN = "hf_write_token_of_the_tests"
READ_TOKEN = "hf_read_token_of_the_tests"
_LFS_BYTES = 100_000


@dataclass
class Commit:
    parent: "Commit | None"
    title: str
    files: dict
    id: str = field(default_factory=lambda: hashlib.sha1(uuid.uuid4().bytes).hexdigest())

    def history(self):
        return [self, *(self.parent.history() if self.parent else ())]


class Repo:
    def __init__(self, private, files=None):
        self.private, self.tags, self.is_gated = private, {}, False
        self.branches = {
            "main": Commit(None, "initial commit", {".gitattributes": b"*.bin lfs", **(files or {})})
        }

    def find(self, revision):
        by_id = {commit.id: commit for head in self.branches.values() for commit in head.history()}
        if commit := (by_id | self.branches | self.tags).get(revision):
            return commit
        raise web.HTTPNotFound(headers={"X-Error-Code": "RevisionNotFound"})


class Hub:
    """`is_down` refuses everything. `lose_replies` commits, and then answers as a broken gateway does.

    `hooks` has a coroutine function for each part of a path. What it returns, unless None, is the answer.
    """

    def __init__(self):
        self.repos, self.url, self._blobs = {}, None, {}
        self.is_down, self.lose_replies, self.refused = False, 0, 0
        self.requests, self.hooks = [], {}

    def app(self):
        @web.middleware
        async def gate(request, handler):
            self.requests.append((request.method, request.path))
            if self.is_down:
                self.refused += 1
                return web.json_response({"error": "down for maintenance"}, status=503)
            for part, hook in self.hooks.items():
                if part in request.path and (answer := await hook()) is not None:
                    return answer
            is_open = request.method in ("GET", "HEAD") or request.path.startswith("/blobs/")
            if not (is_open or _is_allowed(request)):
                return web.json_response({"error": "Invalid credentials"}, status=401)
            return await handler(request)

        app, repo = web.Application(middlewares=[gate], client_max_size=2**30), "{owner}/{name}"
        api = f"/api/{{kind:models|datasets}}/{repo}"
        app.add_routes(
            [
                web.post("/api/repos/create", self._create),
                web.post("/api/validate-yaml", self._validate),
                web.get("/api/whoami-v2", self._whoami),
                web.get(api, self._info),
                web.get(api + "/auth-check/write", self._may_write),
                web.get(api + "/refs", self._refs),
                web.get(api + "/revision/{revision}", self._info),
                web.get(api + "/commits/{revision}", self._commits),
                web.get(api + "/tree/{revision}{folder:.*}", self._tree),
                web.post(api + "/paths-info/{revision}", self._paths),
                web.post(api + "/branch/{revision}", self._branch),
                web.post(api + "/tag/{revision}", self._tag),
                web.delete(api + "/tag/{revision}", self._untag),
                web.post(api + "/preupload/{revision}", self._preupload),
                web.post(api + "/commit/{revision}", self._commit),
                web.post(f"/{repo}.git/info/lfs/objects/batch", self._batch),
                web.put("/blobs/{oid}", self._put),
                web.get(f"/datasets/{repo}/resolve/{{revision}}/{{path:.*}}", self._file),
                web.get(f"/{repo}/resolve/{{revision}}/{{path:.*}}", self._file),
            ]
        )
        return app

    def _repo(self, request):
        repo = self.repos.get("{owner}/{name}".format(**request.match_info))
        if repo is None or (repo.private and not _is_allowed(request)):
            raise web.HTTPNotFound(headers={"X-Error-Code": "RepoNotFound"})
        return repo

    def _at(self, request):
        return self._repo(request).find(request.match_info.get("revision", "main"))

    async def _create(self, request):
        body = await request.json()
        name = f"{body['organization']}/{body['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(bool(body.get("private")) or body.get("visibility") == "private"))
        return web.json_response({"url": f"{self.url}/{name}"}, status=status)

    async def _whoami(self, request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if (role := {WRITE_TOKEN: "write", READ_TOKEN: "read"}.get(token)) is None:
            raise web.HTTPUnauthorized
        orgs = [{"name": "org", "roleInOrg": "write"}]
        return web.json_response({"name": "tester", "orgs": orgs, "auth": {"accessToken": {"role": role}}})

    async def _may_write(self, request):
        self._repo(request)
        if not _is_allowed(request):
            # It repeats the header, as a careless proxy might.
            return web.json_response(
                {"error": f"no rights for {request.headers.get('Authorization')}"}, status=403
            )
        return web.Response()

    async def _refs(self, request):
        def listed(commits, kind):
            return [{"name": n, "ref": f"refs/{kind}/{n}", "targetCommit": c.id} for n, c in commits.items()]

        repo = self._repo(request)
        refs = {"branches": listed(repo.branches, "heads"), "tags": listed(repo.tags, "tags")}
        return web.json_response(refs | {"converts": []})

    async def _validate(self, request):
        assert isinstance(yaml.safe_load((await request.json())["content"].split("---\n")[1]), dict)
        return web.json_response({})

    async def _info(self, request):
        commit, name = self._at(request), "{owner}/{name}".format(**request.match_info)
        about = {"id": name, "sha": commit.id, "private": self._repo(request).private}
        return web.json_response(about | {"siblings": [{"rfilename": f} for f in commit.files]})

    async def _commits(self, request):
        common = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
        return web.json_response(
            [common | {"id": c.id, "title": c.title} for c in self._at(request).history()]
        )

    def _entries(self, request):
        return [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in self._at(request).files.items()
        ]

    async def _tree(self, request):
        if request.match_info["folder"].strip("/"):
            raise web.HTTPNotFound(headers={"X-Error-Code": "EntryNotFound"})
        return web.json_response(self._entries(request))

    async def _paths(self, request):
        wanted = (await request.post()).getall("paths")
        return web.json_response([entry for entry in self._entries(request) if entry["path"] in wanted])

    async def _branch(self, request):
        repo, name = self._repo(request), request.match_info["revision"]
        if name in repo.branches:
            raise web.HTTPConflict
        repo.branches[name] = repo.find((await request.json()).get("startingPoint", "main"))
        return web.json_response({})

    async def _tag(self, request):
        repo, name = self._repo(request), (await request.json())["tag"]
        if name in repo.tags:
            raise web.HTTPConflict
        repo.tags[name] = self._at(request)
        return web.json_response({})

    async def _untag(self, request):
        del self._repo(request).tags[request.match_info["revision"]]
        return web.json_response({})

    async def _preupload(self, request):
        files = [
            {
                "path": f["path"],
                "uploadMode": "lfs" if f["size"] > _LFS_BYTES else "regular",
                "shouldIgnore": False,
            }
            for f in (await request.json())["files"]
        ]
        return web.json_response({"files": files})

    async def _batch(self, request):
        def answer(blob):
            upload = {"actions": {"upload": {"href": f"{self.url}/blobs/{blob['oid']}"}}}
            return blob | ({} if blob["oid"] in self._blobs else upload)

        return web.json_response({"objects": [answer(blob) for blob in (await request.json())["objects"]]})

    async def _put(self, request):
        data = await request.read()
        self._blobs[hashlib.sha256(data).hexdigest()] = data
        return web.Response()

    async def _commit(self, request):
        header, *lines = (json.loads(line) for line in (await request.text()).splitlines())
        repo, name = self._repo(request), request.match_info["revision"]
        parent, files = self._at(request), dict(self._at(request).files)
        if header["value"].get("parentCommit", parent.id) != parent.id:
            raise web.HTTPPreconditionFailed
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if key == "file" else self._blobs[value["oid"]]
                )
        commit = repo.branches[name] = Commit(parent, header["value"]["summary"], files)
        if self.lose_replies:
            self.lose_replies -= 1
            raise web.HTTPBadGateway
        url = "{url}/{owner}/{name}/commit/{id}".format(url=self.url, id=commit.id, **request.match_info)
        return web.json_response({"commitUrl": url, "commitOid": commit.id})

    async def _file(self, request):
        commit = self._at(request)
        if self._repo(request).is_gated and not _is_allowed(request):
            raise web.HTTPUnauthorized(headers={"X-Error-Code": "GatedRepo"})
        if (data := commit.files.get(request.match_info["path"])) is None:
            raise web.HTTPNotFound(headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit.id})
        etag = f'"{hashlib.sha1(data).hexdigest()}"'
        return web.Response(body=data, headers={"X-Repo-Commit": commit.id, "ETag": etag})


def _is_allowed(request):
    return request.headers.get("Authorization") == f"Bearer {WRITE_TOKEN}"


@contextlib.contextmanager
def running_hub(host="127.0.0.1"):
    hub, loop = Hub(), asyncio.new_event_loop()
    runner = web.AppRunner(hub.app(), shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, host, 0).start())
    hub.url = f"http://{host}:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield hub
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()


@contextlib.contextmanager
def pointed_at_hub(monkeypatch, folder):
    """A stand-in for this process's own client, which reads its variables once, as it is imported."""
    from huggingface_hub import constants

    with running_hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
        monkeypatch.setattr("datasets.config.HF_ENDPOINT", hub.url)
        yield hub


def download(hub, repo, revision, folder):
    """The revision's files, as the real client fetches them."""
    from huggingface_hub import snapshot_download

    snapshot_download(repo, revision=revision, endpoint=hub.url, token=WRITE_TOKEN, local_dir=folder)
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
