"""How the model's text becomes an action of an OpenEnv server."""

import pytest

from grpo_trainer.environments.openenv.actions import Unreadable, form_of


@pytest.mark.parametrize("text", ["NaN", "1e999", "[-1e999]", r'["\ud83d"]'])
def test_value_that_a_server_could_not_send_back_is_refused(text):
    form = form_of({"properties": {"guess": {"type": "number"}}}, None)
    with pytest.raises(Unreadable, match="not JSON"):
        form.action(text)
