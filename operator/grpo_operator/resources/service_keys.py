"""The keys of the services that a run calls, such as judges and MCP servers."""

from collections.abc import Collection

from grpo_api.run import Run
from grpo_api.service_keys import KeyRef, key_variables
from grpo_operator.resources.pods import Variables, from_secret


def client_env(run: Run, needed: Collection[KeyRef]) -> Variables:
    """For a container that sends these keys. It gets no other of the run's."""
    return {
        variable: from_secret(ref.secret, ref.name.value)
        for ref, variable in key_variables(run.spec.service_keys).items()
        if ref in needed
    }
