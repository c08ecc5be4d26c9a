import contextlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from grpo_api.errors import InputError
from grpo_cli.importing.hydra import Config, with_overrides
from grpo_cli.importing.source import Options, Source


def config(**values):
    return Config(Source(Path("c.yaml"), values))


def test_references_resolve_as_in_omegaconf():
    values = {
        "pick": "b",
        "table": {"a": {"n": 1}, "b": {"n": 2, "near": "${.n}", "far": "${..a.n}"}},
        "chosen": "${table.${pick}}",
        "through": "${chosen.near}",
        "list": [0, "${table[a].n}"],
        "text": r"x${list.1}-${pick} \${kept}",
        "escaped": r"\${kept}",
    }
    expected = OmegaConf.to_container(OmegaConf.create(values), resolve=True)
    assert {key: config(**values).get(key) for key in values} == expected
    assert expected["text"] == "x1-b ${kept}"


def test_mul_multiplies_whole_numbers():
    assert config(n=4, m="3", product="${mul:${n},${m}}").get("product") == 12


def test_only_what_is_read_is_resolved():
    lazy = config(pick="a", table={"a": {"n": "${n}", "m": "${gone}"}, "b": 1}, n=3, it="${table.${pick}}")
    assert (lazy.get("it.n"), lazy.place("it.n"), lazy.place("it")) == (3, "n", "table.a")
    assert (lazy.get("it.other"), lazy.unread()) == (None, ["table.a.m", "table.b"])


def doubling(pair, first, times=39):
    return {f"k{n}": pair(f"${{k{n - 1}}}") if n else first for n in range(times + 1)} | {
        "a": f"${{k{times}}}"
    }


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"a": "${b}", "b": "${c.d}"}, "c.yaml: b: it refers to c.d, which is not in the file"),
        ({"a": "${...b}", "b": 1}, "not in the file"),
        ({"a": "${b}", "b": "x${a}"}, r"circle \(a -> b -> a\)"),
        ({"a": {"b": "${a}"}}, "a reference to itself"),
        ({"a": "???"}, "must be given"),
        ({"a": "${oc.env:HOME}"}, "the resolver oc.env is not run"),
        ({"a": "${${b}:HOME}", "b": "oc.env"}, "the resolver oc.env is not run"),
        ({"a": "${oc.decode:'1'}"}, "is not run"),
        ({"a": "${mul:2,x}"}, "two whole numbers"),
        ({"a": "${b"}, "not a valid reference"),
        ({"a": "x${b}", "b": [1]}, "cannot be part of a text"),
        (doubling(lambda one: one * 2, "xx"), "65,536 characters"),
        (doubling(lambda one: [one, one], 0), "200,000 values"),
        (doubling(lambda one: f"${{mul:{one},{one}}}", 2, times=8), "too large"),
        ({f"k{n}": f"${{k{n + 1}}}" for n in range(2000)} | {"a": "${k0}"}, "too many keys"),
    ],
)
def test_a_reference_that_cannot_be_resolved_is_explained(values, message):
    with pytest.raises(InputError, match=message):
        config(**values).get("a")


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"abc.[]}:,1\\' ", "${", "${", "}", "mul:", "${b}", "${c}"]), max_size=9))
def test_any_text_gives_a_value_or_an_input_error(pieces):
    with contextlib.suppress(InputError):
        config(a="".join(pieces), b="c", c={"a": [1.5, None]}).get("a")


def test_an_override_goes_to_the_config_only_if_it_has_the_key():
    source = Source(Path("c.yaml"), {"a": {"b": 1}})
    changed, options = with_overrides(source, Options(fields={"a.b": 2, "a.c": 3}))
    assert (changed.values, options.fields, source.values) == ({"a": {"b": 2}}, {"a.c": 3}, {"a": {"b": 1}})
