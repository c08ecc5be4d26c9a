"""examples/retriever-search.yaml, with a policy that follows a script."""

import pytest
import yaml

from grpo_trainer.retriever.model import Retriever
from support.runs import ROOT
from tools.inputs import answers_of, call


@pytest.mark.slow
def test_an_agent_searches_with_an_export(play, tmp_path, tiny_encoder, monkeypatch):
    code, run = yaml.safe_load_all((ROOT / "examples/retriever-search.yaml").read_text())
    (tmp_path / "directory.py").write_text(code["data"]["directory.py"])
    monkeypatch.syspath_prepend(tmp_path)
    Retriever.load(tiny_encoder).save(tmp_path / "export")
    monkeypatch.setenv("RETRIEVER", str(tmp_path / "export"))
    spec = {key: run["spec"][key] for key in ("rewards", "toolUse")}
    rows = (ROOT / "examples" / run["spec"]["dataset"]["path"]).read_text().splitlines()
    (tmp_path / "first.jsonl").write_text(rows[0])
    search = call("search", question="Ada works at Ember.")
    episode = play(
        run["spec"]["tools"], search, r"\boxed{Riga}", dataset={"path": str(tmp_path / "first.jsonl")}, **spec
    )
    ((found, error),) = answers_of(episode)
    assert (found.splitlines()[0], len(found.splitlines()), error) == ("Ada works at Ember.", 2, None)
    assert episode.reward == 1
