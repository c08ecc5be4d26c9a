"""What the operator gives the pods of a run with tools."""

import json

from grpo_api.contract import Env
from grpo_api.service_keys import KeyName, KeyRef, is_key_variable, key_variables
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


def test_no_two_keys_share_a_variable():
    refs = [
        KeyRef(secret, name) for name in (KeyName.JUDGE, KeyName.MCP) for secret in ("a.b", "a--b", "a.b")
    ]
    variables = list(key_variables(refs).values())
    assert variables == ["JUDGE_API_KEY", "JUDGE_API_KEY_2", "MCP_A__B_SECRET", "MCP_A__B_SECRET_2"]
    assert all(map(is_key_variable, variables))
