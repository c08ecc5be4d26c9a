"""Which text is taken for a secret. Every token here is made up."""

import io
import json
import logging
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_api.literal_secrets import literal_secrets, without_literal_secrets
from grpo_api.redaction import redact_stream, redacted
from grpo_api.validation import parse_object
from support.runs import manifest, sweep_manifest

BODY = "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8"
PREFIXES = "hf_ sk- sk-proj- sk-ant-api03- sk-or-v1- ghp_ ghs_ github_pat_ glpat- xoxb- gsk_ e2b_ AIza nvapi-"
TEXTS = [
    *(f"Incorrect key: {prefix}{BODY}." for prefix in PREFIXES.split()),
    f"'first line\\nhf_{BODY}'",
    f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{BODY}",
    f"postgresql://me:{BODY}@db:5432/x",
    f"redis://:{BODY}@cache",
    f"https://me:p@{BODY}@proxy:3128",
    f"https://{BODY}@git.example/repo.git",
    f"403 for https://b.example/x?X-Amz-Credential={BODY}%2F2026&X-Amz-Signature={BODY}",
    f"https://a.example/c?sv=2024&sig={BODY}%3D",
    f"url: /v1/models?key={BODY} (Caused by",
    f"https://a.example/?access_token={BODY}&page=2",
    f"{{'Authorization': 'Bearer {BODY}'}}",
    f"Authorization: Basic {BODY}==",
    f"Illegal header value b'Bearer {BODY}\\n'",
    f'{{"x-api-key": "{BODY}"}}',
    f"OpenAI(api_key='{BODY}')",
    f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}\n-----END RSA PRIVATE KEY-----",
]
SECRET = [
    *((name, BODY) for name in ("OPENAI_API_KEY", "JUDGE_KEY", "MY_TOKEN", "GH_PAT", "apiKey", "API_KEY_2")),
    ("AWS_SECRET_ACCESS_KEY", f"/{BODY}+x"),
    ("PGPASSWORD", "correct horse"),
    ("ANTHROPIC_API_KEY", "supersecretvalue"),
    ("DB_PASS", "hunter2"),
]
HARMLESS = [
    ("TOKENIZERS_PARALLELISM", "false"),
    ("MAX_TOKENS", "131072"),
    ("MAX_NEW_TOKENS", "a great many"),
    ("TOKENIZER_NAME", "Qwen/Qwen2.5-7B"),
    ("EOS_TOKEN", "endoftext"),
    ("ANSWER_TOKEN", "<answer>"),
    ("ANSWER_KEY", "solution"),
    ("HF_TOKEN_PATH", "/var/run/Token"),
    ("GOOGLE_APPLICATION_CREDENTIALS", "/secrets/Key.json"),
    ("SECRET_NAME", "judge-secret"),
    ("PWD", "/Work/Place"),
    ("OPENAI_BASE_URL", "http://localhost:8000/v1"),
    ("OPENAI_API_KEY", "$(OTHER_KEY)"),
    *(("OPENAI_API_KEY", v) for v in ("EMPTY", "dummy", "sk-no-key-required", "not-needed", "token-abc123")),
]


def with_env(name, value):
    return manifest(workers={"env": [{"name": "FIRST", "value": "1"}, {"name": name, "value": value}]})


@pytest.mark.parametrize("text", TEXTS)
def test_well_known_shape_is_hidden(text):
    assert BODY[-12:] not in redacted(text)


@pytest.mark.parametrize(
    "text",
    [
        "hf_hub_download() got an unexpected keyword argument 'max_new_tokens'",
        "pip install sk-learn-extra-long-package-name; task-0123456789abcdef0123456789",
        "https://hub.example/org/model/resolve/0123456789abcdef0123456789abcdef01234567/a.json?download=true",
        "ssh://git@example.org:22/repo and http://[::1]:8000/v1?max_tokens=100000&key=answer",
        "Bearer authentication is required. Set api_key=os.environ['KEY'], with token: 151645.",
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert redacted(text) == text


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*TEXTS, "://", "a:b", "@", "?sig=", " ", "***"]) | st.text(max_size=4)))
def test_redacted_text_still_fits_its_field(parts):
    assert len(redacted(text := "".join(parts))) <= len(text)


@pytest.mark.parametrize(("name", "value"), SECRET)
def test_secret_variable_is_hidden_in_text_and_in_a_stored_spec(monkeypatch, name, value):
    monkeypatch.setenv(name, f"{value}\n")
    assert redacted(f"key {value}, or /{quote(value)}") == "key ***, or /***"
    assert without_literal_secrets(with_env(name, value)) == with_env(name, "***")


@pytest.mark.parametrize(("name", "value"), HARMLESS)
def test_other_variable_is_left_alone(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert redacted(f"got {value}") == f"got {value}"
    assert list(literal_secrets(with_env(name, value))) == []


def test_whatever_a_run_takes_from_a_secret_or_writes_as_one_is_known_to_its_processes(monkeypatch, tmp_path):
    from_secret = {"name": "JUDGE", "valueFrom": {"secretKeyRef": {"name": "judge", "key": "api-key-1"}}}
    document = manifest(workers={"env": [from_secret]}, workflow={"options": {"password": "opensesame"}})
    (tmp_path / "run.json").write_text(json.dumps(document))
    monkeypatch.setenv("GRPO_RUN_FILE", str(tmp_path / "run.json"))
    monkeypatch.setenv("JUDGE", "abracadabra")
    assert redacted("abracadabra, opensesame, api-key-1") == "***, ***, api-key-1"


def test_stored_run_or_sweep_has_no_secret_anywhere_and_is_still_valid():
    env = [
        {"name": "OPENAI_API_KEY", "value": BODY},
        {"name": "HTTPS_PROXY", "value": f"http://me:{BODY}@proxy"},
    ]
    run = manifest(
        rewards=None,
        workflow={"name": "custom", "function": "mine:flow", "options": {"judge": {"api_key": BODY}}},
        workers={"env": env, "gpus": 1},
        rollout={
            "engine": "Sidecar",
            "sidecar": {"env": env, "args": ["--hf-token", BODY, f"--api-key={BODY}"]},
        },
        hub={"repo": "org/model", "secretName": "hf-writer-1", "publisher": {"env": env}},
        trainerArgs={"model_init_kwargs": {"token": BODY}},
    )
    run["metadata"]["annotations"] = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps(run)}
    variants = [{"set": {"workers.env": env}}]
    sweep = sweep_manifest(
        run, grid={"workflow.options.judge.api_key": [BODY, f"{BODY}2"]}, variants=variants
    )
    for document in (run, sweep):
        stored = without_literal_secrets(document)
        text = json.dumps(parse_object(stored, "test").to_json())
        assert (BODY in text, "http://***@proxy" in text, "hf-writer-1" in text) == (False, True, True)
        assert without_literal_secrets(stored) == stored != document


def test_stream_hides_prints_and_logs_of_a_handler_that_was_there_before():
    stream = io.TextIOWrapper(io.BytesIO(), write_through=True)
    handler = logging.StreamHandler(stream)
    redact_stream(stream)
    print("key:", f"hf_{BODY}", file=stream)
    handler.handle(logging.makeLogRecord({"msg": "key: %s", "args": (f"hf_{BODY}",)}))
    assert stream.buffer.getvalue() == b"key: ***\nkey: ***\n"
