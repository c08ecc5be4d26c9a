"""Episodes against OpenEnv's own server."""

import gzip
import json
import threading

import pytest
import yaml

from environments.elsewhere import OPENENV_TOKEN, openenv_server, play
from episodes.players import Script, batches_of, lake_manifest, play_jobs
from grpo_api.environments import Environment, Game
from grpo_api.errors import Outage
from grpo_api.service_keys import KeyName, KeyRef
from grpo_api.validation import parse_object
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.environments.catalogue import opened
from grpo_trainer.environments.playing import puzzle_job
from grpo_trainer.environments.services import Services
from grpo_trainer.environments.trial import try_out
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.preflight.episodes import check_environment
from grpo_trainer.rewards.samples import GradingContext
from support.local import eventually, grpo, status_of, train
from support.runs import ROOT, merged

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("openenv")]

KEY = KeyRef("key", KeyName.OPENENV)


@pytest.fixture(scope="module")
def url():
    with openenv_server() as address:
        yield address


@pytest.fixture
def services():
    keys = {KEY: OPENENV_TOKEN, KEY._replace(secret="wrong"): "some-other-token"}
    with Services(GradingContext(0, max_wait_seconds=0, service_keys=keys)) as opened_services:
        yield opened_services


def at(url, path, **fields):
    return Game(name="openenv", url=f"{url}/{path}", **fields)


def rewards(episode):
    return [step.reward for step in episode.steps]


def test_text_goes_whole_into_the_required_field_and_metadata_stays_hidden(url, services, tokenizer):
    game = at(url, "parrot", options={"greeting": "Hi"}, instruction="Chat.")
    episode, prompts = play(tokenizer, services, game, "a || b\nc", "bye", first_seed=5)
    assert (rewards(episode), episode.ending, episode.is_success) == ([0, 1], "Done", True)
    assert "Chat.\nAn action is: What to say.\n" in prompts[0]
    assert "State:\nheard: Hi 5\ncount: 0\n" in prompts[0]
    assert "State:\nheard:\na || b\nc\ncount: 1\n" in prompts[1]
    assert "solution" not in prompts[1]


@pytest.mark.parametrize(("threshold", "is_success"), [(None, False), (0.5, True)])
def test_last_reward_decides_success(threshold, is_success, url, services, tokenizer):
    game = at(url, "parrot", observation_fields=["heard"], success_reward=threshold)
    episode, prompts = play(tokenizer, services, game, "enough")
    assert (episode.reward, episode.is_success) == (0.5, is_success)
    assert "State:\nHello 0\nActions left" in prompts[0]


def test_several_fields_are_json_and_what_is_refused_is_an_invalid_action(url, services, tokenizer):
    answers = ["push", "[" * 1100, '{"kind": "push", "metadata": {}}', '{"kind": "push", "force": 9}']
    episode, prompts = play(tokenizer, services, at(url, "cart"), *answers, '{"kind": "push", "force": 2}')
    assert (rewards(episode), episode.is_success) == ([-0.1] * 4 + [-1], True)
    assert '"kind": {"enum": ["push", "pull"], "type": "string"}' in prompts[0]
    for said in (
        "it is not JSON",
        "may have only kind, force",
        "force: Input should be less than or equal to 3",
    ):
        assert said in prompts[-1]


def test_one_field_with_choices_lists_them(url, services, tokenizer):
    episode, prompts = play(
        tokenizer, services, at(url, "cart", action_fields=["kind"]), "jump", "PUSH", "push"
    )
    assert "The actions are: push, pull." in prompts[0]
    assert (rewards(episode), episode.is_success) == ([-0.1, -1, -1], True)


def test_field_that_is_a_number_is_read_as_json(url, services, tokenizer):
    episode, prompts = play(tokenizer, services, at(url, "guessing"), "one", "NaN", "99")
    assert "Guess my number.\nAn action is a whole number: Your guess\n" in prompts[0]
    assert rewards(episode) == [-0.1, -0.1, 0]


def test_environment_built_on_mcp_is_played_by_calls(url, services, tokenizer):
    calls = [("pick", {}), ("dial", {"code": "x"}), ("dial", {"code": 1}), ("dial", {"code": 7})]
    answers = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    episode, prompts = play(tokenizer, services, at(url, "safe"), *answers)
    assert (rewards(episode), episode.is_success) == ([-0.1, -0.1, 0, 1], True)
    assert "dial: Tries a code. Takes {" in prompts[0]
    assert "State:\nOpen the safe.\n" in prompts[0]
    assert "State:\nIt stays shut.\n" in prompts[-1]


def test_action_that_makes_the_server_raise_or_hang_up_is_the_models_doing(url, services, tokenizer):
    episode, prompts = play(tokenizer, services, at(url, "parrot"), "illegal", "rude")
    assert "The action was refused: that move is illegal\nheard: Hello 0" in prompts[1]
    assert (episode.ending, episode.blame, episode.reward) == ("Error", "model", -0.1)


def test_observation_is_never_a_token_of_the_chat_template(url, services, tokenizer):
    def ends_in_prompts(greeting):
        episode, _ = play(
            tokenizer, services, at(url, "parrot", options={"greeting": greeting}), "illegal", "a"
        )
        return [list(each).count(tokenizer.eos_token_id) for each in episode.trajectories[0].prompts()]

    assert ends_in_prompts(f"a{tokenizer.eos_token}b") == ends_in_prompts("ab")


def test_episodes_wait_for_a_full_server_for_longer_than_their_time(url, services, tokenizer):
    rules = Environment(mix=[at(url, "parrot")], think=False)
    jobs = [puzzle_job(rules, number, Chat(tokenizer, None), services=services) for number in range(12)]
    with Services(GradingContext(0)) as others, opened(rules.mix[0], others) as holder:
        threading.Timer(2.5, holder.close).start()
        played = play_jobs(jobs, Script(tokenizer, lambda _: "bye</answer>"), timeout_seconds=2, tries=1)
    assert [(each.reward, each.error) for each in played] == [(1, None)] * 12
    assert min(each.seconds for each in played) > 2


@pytest.mark.acceptance
def test_lost_server_gives_no_reward_and_is_waited_for(tokenizer):
    reasons, played = [], []
    with Services(GradingContext(0, on_wait=reasons.append)) as services:
        with openenv_server() as url:
            lost, _ = play(tokenizer, services, at(url, "parrot"), "a", "pull the plug")
        assert (lost.blame, lost.reward) == ("service", None)
        waiting = threading.Thread(
            target=lambda: played.extend(play(tokenizer, services, at(url, "parrot"), "bye")), daemon=True
        )
        waiting.start()
        eventually(lambda: reasons)
        with openenv_server(url.rpartition(":")[2]):
            waiting.join(60)
    assert ("cannot be reached" in reasons[0], reasons[-1], played[0].reward) == (True, None, 1)


def test_token_is_sent(url, services, tokenizer):
    assert play(tokenizer, services, at(url, "guarded", secret_name="key"), "bye")[0].is_success


@pytest.mark.parametrize(
    ("path", "fields", "said"),
    [
        ("nothing", {}, "url: .* answered 404 to /schema"),
        ("guarded", {}, "secretName: .* answered 401 .* under OPENENV_TOKEN"),
        ("guarded", {"secret_name": "wrong"}, "secretName: .* answered 401"),
        ("guarded", {"secret_name": "absent"}, "secretName: there is no token.* OPENENV_ABSENT_SECRET"),
        ("parrot", {"action_fields": ["txt"]}, "actionFields: .* no txt. They have text, is_loud"),
        ("parrot", {"action_fields": ["is_loud"]}, "actionFields: .* need text"),
        ("parrot", {"observation_fields": ["herd"]}, "observationFields: .* no herd. It sends .*heard"),
        ("parrot", {"options": {"greeting": 3}}, "options: the server's reset failed"),
        ("parrot", {"options": {"seed": 3}}, "options: remove seed"),
    ],
)
def test_bad_entry_is_refused_with_its_field(path, fields, said, url, services, tokenizer):
    rules = Environment(mix=[at(url, path, **fields)])
    with pytest.raises(RunFailure, match=rf"^spec.environment.mix\[0\]: {said}") as raised:
        try_out(rules, Chat(tokenizer, None), "spec.environment", services)
    assert "some-other-token" not in str(raised.value)


def test_preflight_tries_the_server_if_it_has_the_token_and_calls_its_absence_an_outage(url, tokenizer):
    def check(game, **keys):
        document = lake_manifest("model", environment={"mix": [game.to_json()]})
        context = GradingContext(0, max_wait_seconds=0, **keys)
        (found,) = check_environment(parse_object(document, "").spec, Chat(tokenizer, None), context)
        return found.reason

    game = at(url, "guarded", secret_name="key")
    assert (check(game), check(game, service_keys={KEY: OPENENV_TOKEN})) == ("NotChecked", "Passed")
    with pytest.raises(Outage, match="cannot be reached"):
        check(at("http://127.0.0.1:9", "closed"))


@pytest.mark.acceptance
def test_example_trains_on_two_ranks_beside_a_guarded_server_whose_token_is_written_nowhere(
    url, player, tmp_path
):
    document = yaml.safe_load((ROOT / "examples/openenv/run.yaml").read_text())
    (guessing,) = document["spec"]["environment"]["mix"]
    mix = [
        guessing | {"url": f"{url}/guessing"},
        at(url, "guarded", secret_name="key", alias="own").to_json(),
    ]
    spec = {
        "model": {"name": str(player)},
        "environment": {"mix": mix},
        "training": {"maxSteps": 2},
        "workers": {"nodes": 2},
    }
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}}
    run_dir = train(
        tmp_path, secret | {"stringData": {"OPENENV_TOKEN": OPENENV_TOKEN}}, merged(document, {"spec": spec})
    )
    episodes = [each for batch in batches_of(run_dir).values() for each in batch]
    assert {(each.tag, each.error) for each in episodes} == {("openenv", None), ("own", None)}
    assert all("score" in each["benchmarks"][0] for each in status_of(run_dir)["checkpoints"])
    for file in filter(lambda each: each.is_file(), run_dir.rglob("*")):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        assert OPENENV_TOKEN.encode() not in content, file


@pytest.mark.acceptance
def test_grpo_eval_plays_a_server_with_a_token_from_the_shell(url, player, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENENV_KEY_SECRET", OPENENV_TOKEN)
    rules = {"mix": [at(url, "guarded", secret_name="key").to_json()], "maxTurns": 2, "maxPromptTokens": 999}
    options = ["--environment", json.dumps(rules), "--limit", "3"]
    done = grpo(
        "eval", player, "-b", "environment", *options, "--max-completion-tokens", "4", "--output", tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert len((tmp_path / "environment/episodes.jsonl").read_text().splitlines()) == 3
