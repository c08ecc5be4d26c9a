"""What the operator gives the pods of a run with tools."""

import json

from grpo_api.contract import Env
from grpo_operator.plan import first_objects
from grpo_operator.settings import Settings
from support.runs import make_run

SERVER = {"name": "mcp", "url": "http://search:8000/mcp", "secretName": "my-search"}


def planned(*tools):
    objects = first_objects(make_run(tools=list(tools)), "Job", Settings())
    pod = [each for each in objects if each["kind"] == "Job"][-1]["spec"]["template"]["spec"]
    variables = {variable["name"]: variable for variable in pod["containers"][0]["env"]}
    return {each["kind"] for each in objects}, variables, json.dumps(pod["volumes"])


def test_only_python_and_shell_start_a_router():
    for tool, needs_one in (({"name": "python"}, True), ({"name": "shell"}, True), (SERVER, False)):
        kinds, variables, _ = planned(tool)
        assert ("Deployment" in kinds, Env.SANDBOX_URL in variables) == (needs_one, needs_one)


def test_the_trainer_gets_a_servers_token_and_a_functions_code():
    _, variables, volumes = planned(SERVER, {"name": "custom", "function": "a:b", "configMap": "my-code"})
    source = variables["MCP_MY_SEARCH_SECRET"]["valueFrom"]["secretKeyRef"]
    assert (source["name"], source["key"], "my-code" in volumes) == ("my-search", "MCP_TOKEN", True)
