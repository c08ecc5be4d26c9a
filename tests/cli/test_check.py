import json
import subprocess
import sys

import pytest
import yaml

from rewards.harness import closed_port, http_reply, service
from support.local import grpo, write_manifest
from support.runs import ROOT, manifest


def test_every_example_is_valid():
    examples = sorted([*ROOT.glob("examples/*.yaml"), *ROOT.glob("examples/*/run.yaml")])
    done = grpo("validate", *examples)
    assert done.returncode == 0, done.stderr
    assert {line.split(": ")[0] for line in done.stdout.splitlines()} == set(map(str, examples))


def test_mistakes_exit_2_with_file_field_and_fix(tmp_path):
    file = write_manifest(tmp_path, manifest(rewards=[{"name": "acuracy"}], training={"learningrate": 1}))
    done = grpo("validate", file, tmp_path / "absent.yaml")
    first, second, third = done.stderr.splitlines()
    assert done.returncode == 2
    assert first == f"{file}: spec.training.learningrate: unknown field; did you mean learningRate?"
    assert second.startswith(f"{file}: spec.rewards[0].name: 'acuracy' is not known; did you mean accuracy?")
    assert "absent.yaml: cannot be read" in third


@pytest.mark.parametrize(("backend", "kinds"), [("Job", ["Service", "Job"]), ("PyTorchJob", ["PyTorchJob"])])
def test_render_prints_the_first_attempt(tmp_path, backend, kinds):
    done = grpo(
        "render", write_manifest(tmp_path, manifest()), "--backend", backend, "--set", "workers.nodes=2"
    )
    objects = list(yaml.safe_load_all(done.stdout))
    assert [obj["kind"] for obj in objects] == ["NetworkPolicy", "PersistentVolumeClaim", "ConfigMap", *kinds]
    assert objects[1]["spec"]["accessModes"] == ["ReadWriteMany"]


def test_render_quotes_text_that_kubectl_would_read_as_a_number(tmp_path):
    document = manifest(workers={"env": [{"name": "LIMIT", "value": "1e5"}]})
    (file := tmp_path / "run.json").write_text(json.dumps(document))
    assert 'value: "1e5"' in grpo("render", file).stdout


def test_validate_and_render_load_no_torch_and_no_importer():
    script = (
        "import sys; from grpo_cli.main import app\n"
        "for command in ('validate', 'render'): app([command, sys.argv[1]], standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules or 'omegaconf' in sys.modules)"
    )
    command = [sys.executable, "-c", script, ROOT / "examples/quickstart.yaml"]
    assert subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.slow
def test_status_of_nothing_says_where_it_looked(tmp_path):
    assert "has no run.json" in grpo("status", tmp_path).stderr
    done = grpo("status", "absent", cwd=tmp_path)
    assert (done.returncode, "no kubeconfig" in done.stderr) == (2, True), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "status"), [(None, 3), (503, 3), (403, 2)])
def test_status_tells_a_cluster_that_is_away_from_one_that_refuses(tmp_path, answer, status):
    with service(lambda _: http_reply(answer, "{}")) if answer else closed_port() as url:
        config = {
            "current-context": "own",
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
            "clusters": [{"name": "own", "cluster": {"server": url}}],
            "users": [{"name": "own", "user": {"token": "none"}}],
        }
        (file := tmp_path / "kubeconfig").write_text(json.dumps(config))
        done = grpo("status", "grpo/demo", cwd=tmp_path, env={"KUBECONFIG": str(file)})
    assert (done.returncode, done.stderr.count("\n")) == (status, 1), done.stderr
