import os

import pytest

from cluster import harness


@pytest.fixture(scope="session")
def operator():
    if "GRPO_TEST_KUBECONFIG" not in os.environ:
        pytest.skip("these tests use only the cluster that `make test-cluster` starts")
    harness.make_namespace(harness.SYSTEM)
    harness.install()
    harness.restart_operator()  # on a cluster that is kept, the image may be newer than the pod


@pytest.fixture
def team(operator, tmp_path, tiny_model, request):
    team, failures = harness.Team(tmp_path, tiny_model), request.session.testsfailed
    yield team
    if request.session.testsfailed > failures:
        print(team.describe())
    team.kubectl("delete", "sweep,grpo,sft,retriever,pods", "--all", "--wait=false")
    harness.kubectl("delete", "namespace", team.name, "--wait=false")
