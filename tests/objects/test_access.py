"""Getting into a store: what is refused and in which words, identities, and GCS's conditions."""

import itertools
import json
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from grpo_api.errors import Outage
from grpo_api.object_storage import variable_of
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.runtime.failures import describe
from grpo_trainer.storage.objects.access import Access
from grpo_trainer.storage.objects.bucket import PART_BYTES, Bucket, below
from grpo_trainer.storage.objects.errors import Conflict
from grpo_trainer.storage.objects.probe import probe
from objects.saves import bucket
from support.local import grpo

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]


def in_pod(secret, **env):
    env |= {"GRPO_STORAGE_SECRET_NAME": "s3"} | {variable_of(key): value for key, value in secret.items()}
    return Access.from_environment(env, wait_seconds=0)


@contextmanager
def standing_in(answer, tls=None):
    """A server on loopback. `answer` takes a request and its body, and gives status, headers and body."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            status, headers, body = answer(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_secret_serves_whatever_other_account_the_variables_name(s3, url, monkeypatch):
    others = {"AWS_ACCESS_KEY_ID": "other", "AWS_SECRET_ACCESS_KEY": "other", "AWS_SESSION_TOKEN": "other"}
    for name, value in (others | {"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:9"}).items():
        monkeypatch.setenv(name, value)
    with_line_breaks = {key: f"{value}\n" for key, value in s3.env.items()}
    probe(objects := Bucket(url, in_pod(with_line_breaks, **others)))
    assert objects.sizes() == {}


@pytest.mark.parametrize(
    ("changes", "reason", "words"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong-0123456789"}, "StorageDenied", "SignatureDoesNotMatch"),
        ({"AWS_ACCESS_KEY_ID": "nobody"}, "StorageDenied", "InvalidAccessKeyId"),
        ({"AWS_SECRET_ACCESS_KEY": ""}, "StorageDenied", "no AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:9"}, "StorageDenied", "must be like https://"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:nine"}, "StorageDenied", "must be like https://"),
        ({"AWS_REGION": "us east"}, "StorageDenied", "AWS_REGION in .* holds a space"),
        ("reader", "StorageDenied", "to read, write and delete"),
        ("bucket", "BucketNotFound", "no such bucket"),
    ],
)
def test_what_waiting_cannot_mend_is_refused_at_once(s3, url, changes, reason, words):
    secret = s3.reader_env if changes == "reader" else s3.env | ({} if changes == "bucket" else changes)
    with pytest.raises(RunFailure, match=words) as raised:
        probe(Bucket("s3://none/runs" if changes == "bucket" else url, in_pod(secret)))
    failure = describe(raised.value, 0)
    assert (failure.reason, failure.is_retryable) == (reason, False)
    assert changes == "bucket" or "Secret s3 (spec.storage.secretName)" in failure.message


def test_refusal_after_the_key_has_worked_is_worth_another_attempt(s3, url):
    objects = bucket(url, s3.reader_env)
    objects.is_proven = True
    with pytest.raises(Outage, match="AccessDenied"):
        objects.write("a", b"", replaces=None)


def test_job_gives_up_on_a_store_that_is_away_with_a_reason_that_costs_no_retry(relay, url):
    relay.on_request = lambda *_: "busy"
    with pytest.raises(Outage) as raised:
        Bucket(url, in_pod(relay.env)).sizes()
    assert describe(raised.value, 0).reason == "StorageUnavailable"


def test_workload_identity_needs_no_key(s3, url, tmp_path, monkeypatch):
    """The stand-in is the agent of EKS Pod Identity."""
    (tmp_path / "token").write_text("of-the-pod")
    keys = {
        "AccessKeyId": s3.env["AWS_ACCESS_KEY_ID"],
        "SecretAccessKey": s3.env["AWS_SECRET_ACCESS_KEY"],
        "Token": "",
        "Expiration": "2099-01-01T00:00:00Z",
    }

    def agent(request, _):
        return (
            (200, {}, json.dumps(keys).encode())
            if request.headers["Authorization"] == "of-the-pod"
            else (403, {}, b"")
        )

    with standing_in(agent) as address:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", address)
        monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))
        endpoint = {"AWS_ENDPOINT_URL": s3.env["AWS_ENDPOINT_URL"]}
        probe(Bucket(url, in_pod(endpoint, GRPO_STORAGE_ACCOUNT_NAME="trainer")))


def test_bucket_in_another_region_is_named_as_that(s3, url):
    with standing_in(lambda *_: (301, {}, b"")) as address, pytest.raises(RunFailure, match="Set AWS_REGION"):
        Bucket(url, in_pod(s3.env | {"AWS_ENDPOINT_URL": address})).sizes()


def test_private_authority_is_refused_until_its_certificate_is_named(s3, url, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=store"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with standing_in(lambda *_: (200, {}, b"<ListBucketResult></ListBucketResult>"), tls) as address:
        access = in_pod(s3.env | {"AWS_ENDPOINT_URL": address})
        with pytest.raises(RunFailure, match="SSL_CERT_FILE"):
            Bucket(url, access).sizes()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert Bucket(url, access).sizes() == {}


def gcs(*, has_conditions):
    """The part of GCS's XML API that small objects need."""
    objects, generations = {}, itertools.count(1)

    def answer(request, body):
        path, wanted = request.path, request.headers.get("x-goog-if-generation-match")
        if "list-type" in path:
            return 200, {}, b"<ListBucketResult></ListBucketResult>"
        if request.command == "PUT":
            if has_conditions and int(wanted) != objects.get(path, (0,))[0]:
                return 412, {}, b""
            objects[path] = (next(generations), body)
        if path not in objects:
            return 404, {}, b"<Error><Code>NoSuchKey</Code></Error>"
        generation, data = objects.pop(path) if request.command == "DELETE" else objects[path]
        headers = {
            "ETag": '"1"',
            "x-goog-generation": generation,
            "Last-Modified": request.date_time_string(),
        }
        return 200, headers, data if request.command in ("GET", "HEAD") else b""

    return standing_in(answer)


def google_bucket(address):
    key = {
        "gcs_base_url": address,
        "disable_oauth": True,
        "client_email": "",
        "private_key": "",
        "private_key_id": "",
    }
    return Bucket("gs://bucket/runs", in_pod({"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(key)}))


def test_writes_to_gcs_are_held_to_a_generation():
    with gcs(has_conditions=True) as address:
        probe(objects := google_bucket(address))
        first = objects.write("index.json", b"1", replaces=None)
        objects.write("index.json", b"2", replaces=objects.read("index.json")[1])
        with pytest.raises(Conflict):
            objects.write("index.json", b"3", replaces=first)
        objects.delete(["missing"])


def test_store_that_ignores_conditions_is_refused():
    with gcs(has_conditions=False) as address, pytest.raises(RunFailure, match="conditional writes"):
        probe(google_bucket(address))


def test_key_that_cannot_be_read_is_not_quoted():
    with pytest.raises(RunFailure, match="is no JSON key file") as raised:
        Bucket("gs://bucket/runs", in_pod({"GOOGLE_SERVICE_ACCOUNT_KEY": '"not-to-be-shown"'}))
    assert "not-to-be-shown" not in str(raised.value)


def test_preflight_fetches_only_the_head_of_large_weights(s3, url, tmp_path):
    (tmp_path / "weights").write_bytes(b"w" * (PART_BYTES + 2))
    objects = bucket(url, s3.env)
    objects.download(
        "weights", objects.upload("weights", tmp_path / "weights"), tmp_path / "head", is_head_enough=True
    )
    assert (tmp_path / "head").read_bytes() == b"w" * PART_BYTES + b"\0\0"


@pytest.mark.parametrize("name", ["../beside", "/etc/file", "a/../../b"])
def test_name_from_the_store_stays_in_its_folder(tmp_path, name):
    with pytest.raises(RunFailure, match="leads out of its folder"):
        below(tmp_path, name)


def test_command_says_which_url_to_give(s3, url):
    done = grpo("doctor", url, env=s3.reader_env)
    assert (done.returncode, "Give the run's status.storage.url" in done.stderr) == (2, True)
