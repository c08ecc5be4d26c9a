"""The Hub's data sets, through the real client and a loopback stand-in."""

import hashlib
import io
import json
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from benchmarks.bench import lcb_row, make_run, problems_of
from grpo_api.errors import Outage
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.preflight.benchmarks import check_benchmark

pytestmark = pytest.mark.xdist_group("benchmarks")

COMMIT = "c" * 40
LCB = "livecodebench/code_generation_lite"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        repository, _, name = (
            path.removeprefix("/api").removeprefix("/datasets/").replace("/", ":", 1).partition("/")
        )
        files = self.server.repositories.get(repository.replace(":", "/"), {})
        if self.server.refusal:
            self._reply(self.server.refusal[0], b"", {"X-Error-Code": self.server.refusal[1]})
        elif name.startswith("tree/"):
            listing = [{"type": "file", "path": n, "size": len(d), "oid": _etag(d)} for n, d in files.items()]
            self._reply(200, json.dumps(listing).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": file} for file in files]
            self._reply(200, json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings}).encode())
        elif (file := name.split("/", 2)[2]) in files:
            self.server.fetched.add(file)
            self._reply(200, files[file], {"ETag": _etag(files[file])})
        else:
            self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _etag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.fetched, server.refusal = {}, set(), None
        url = f"http://127.0.0.1:{server.server_port}"
        # The client reads HF_ENDPOINT and its other variables once, into these.
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(*rows):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), file := io.BytesIO())
    return file.getvalue()


def ids(name, **fields):
    return [problem.id for problem in problems_of(name, **fields).problems]


def test_each_benchmark_finds_its_files(hub):
    maths = {"problem": "One?", "solution": "It is 1.", "answer": "1"}
    table = "Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3,Record ID\n"
    hub.repositories = {
        "HuggingFaceH4/MATH-500": {"test.jsonl": jsonl({**maths, "unique_id": "test/algebra/1.json"})},
        "HuggingFaceH4/aime_2024": {"data/train-00000-of-00001.parquet": parquet({**maths, "id": 60})},
        "yentinglin/aime_2025": {
            "data/train-00000-of-00001-243207c6c994e1bd.parquet": parquet({**maths, "id": 0}),
            "part1/train-00000-of-00001.parquet": parquet({**maths, "id": 1}),
        },
        "Idavidrein/gpqa": {"gpqa_diamond.csv": f'{table}"Which,\nthen?",a,b,c,d,rec1\n'.encode()},
    }
    found = [ids(name) for name in ("math_500", "aime24", "aime25", "gpqa")]
    assert found == [["test/algebra/1.json"], ["60"], ["0"], ["rec1"]]
    assert not any(fnmatch(file, "part1/*") for file in hub.fetched)


def test_livecodebench_fetches_only_the_files_that_it_needs(hub):
    hub.repositories[LCB] = {f"test{n}.jsonl": jsonl(lcb_row(f"p{n}", [("", "")])) for n in (3, 4, 5, 6)}
    assert (ids("lcb", limit=1), hub.fetched) == (["p4"], {"test4.jsonl"})
    assert (ids("lcb"), hub.fetched) == (["p4", "p5"], {"test4.jsonl", "test5.jsonl"})
    with pytest.raises(RunFailure, match=r"has no file test7\.jsonl\. Check release"):
        ids("lcb", release="v7")


def test_gated_data_asks_for_a_token(hub):
    hub.refusal = (401, "GatedRepo")
    with pytest.raises(RunFailure, match=r"Idavidrein/gpqa is gated.*readSecretName"):
        ids("gpqa")


@pytest.mark.parametrize("name", ["gpqa", "aime24", "lcb"])
@pytest.mark.parametrize(
    ("refusal", "evaluation", "level"),
    [
        ((401, "GatedRepo"), {}, "Error"),
        ((403, "GatedRepo"), {}, "Error"),
        ((401, "GatedRepo"), {"envFrom": [{"secretRef": {"name": "hf"}}]}, "Warning"),
        ((501, ""), {}, "Warning"),
    ],
)
def test_preflight_stops_a_run_that_may_not_read_its_benchmark(name, refusal, evaluation, level, hub):
    hub.refusal, spec = refusal, make_run("unused", {"name": name}, evaluation=evaluation).spec
    assert check_benchmark(spec.benchmarks[0], spec).level == level


def test_a_hub_in_trouble_is_an_outage(hub):
    hub.refusal = (501, "")
    for name in ("math_500", "aime24"):
        with pytest.raises(Outage, match="The Hub did not deliver"):
            ids(name)
