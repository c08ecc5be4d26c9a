"""The command, its files and its output."""

import re
import shlex
import subprocess
import sys

import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from grpo_api.errors import InputError
from grpo_api.yaml_files import dump_documents, parse_documents
from grpo_cli import manifests
from importing.recipes import from_text, import_file, run_of, text_of
from support.local import grpo
from support.runs import ROOT


def test_the_command_of_the_docs_gives_a_valid_manifest_and_loads_no_torch(tmp_path):
    page = (ROOT / "docs/reference/importing.md").read_text().replace("\\\n", "")
    arguments = shlex.split(re.search(r"^grpo (import examples/.*) > run.yaml$", page, re.MULTILINE)[1])
    script = (
        "import sys; from grpo_cli.main import app\n"
        "app(sys.argv[1:], standalone_mode=False); sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.startswith(
        "qwen-gsm8k: effective batch 96 completions (3 GPUs x 2 micro-batches of 16)"
    )
    (tmp_path / "run.yaml").write_text(done.stdout)
    (run,) = manifests.load(tmp_path / "run.yaml").runs
    spec = run.spec
    assert (spec.hub.repo, spec.training.offload) == ("my-org/qwen-gsm8k", "Optimizer")
    assert spec.rewards[0].column == "answer"
    assert ("learningRate: 2.0e-6\n" in done.stdout, "systemPrompt: |-\n" in done.stdout) == (True, True)


def test_bad_input_prints_only_messages_and_no_token(tmp_path):
    token = "hf_" + "b2" * 17
    (tmp_path / "good.yaml").write_text(text_of())
    (tmp_path / "bad.yaml").write_text(text_of(reward_funcs=[token]))
    done = grpo("import", "good.yaml", "bad.yaml", "absent.yaml", cwd=tmp_path)
    assert (done.returncode, done.stdout, token in done.stderr) == (2, "", False)
    assert [line.split(":")[0] for line in done.stderr.splitlines()] == ["bad.yaml", "absent.yaml"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_with_anchors_reads_the_same(tmp_path, encoding):
    text = text_of() + "max_prompt_length: &n 99\nmax_completion_length: *n\n<<: {seed: 7}\nbf16: yes\n"
    (tmp_path / "r.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    expected = run_of(max_prompt_length=99, max_completion_length=99, seed=7)
    assert import_file(tmp_path / "r.yaml").spec == expected.spec


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ("- a", "a list"),
        ("#!/bin/bash\nsrun train", "plain text"),
        ("a: 1\n---\nb: 2", "2 YAML documents"),
        (text_of() + "bf16: false", "bf16 is also set on line 1"),
        ("a:\xa01\nb: 2", "Line 1 has a no-break space"),
        ("```yaml\na: 1\n```", "Remove Markdown"),
        ("apiVersion: v1\nkind: Pod", "a Kubernetes manifest"),
        ("distributed_type: FSDP", "--accelerate"),
        ("actor_rollout_ref: {}", "verl's default"),
        ("model_name_or_path: m\nbeta: 0.1\nmax_length: 9", "DPO"),
        ("model_name_or_path: m", "GRPO or SFT"),
        ("name: x", "no recipe"),
    ],
)
def test_a_file_of_another_kind_is_named(text, words):
    with pytest.raises(InputError, match=f"^recipe.yaml.*{words}"):
        from_text(text)


@pytest.mark.parametrize("text", ["no", "y", "05.30", "1e-6", "089", "0o17", "null", "2025-01-01"])
def test_text_that_looks_like_another_type_is_quoted(text):
    assert dump_documents([{"a": text}]) in (f'a: "{text}"\n', f"a: '{text}'\n")


@settings(phases=[Phase.generate], derandomize=True, deadline=None, database=None)
@given(st.text(" \t\r\n\x85\u2028\0#:a{'é😀1e-.") | st.floats(allow_nan=False))
def test_what_is_written_is_read_back(value):
    text = dump_documents([{"a": value}])
    assert parse_documents(text, "") == [yaml.safe_load(text)] == [{"a": value}]
