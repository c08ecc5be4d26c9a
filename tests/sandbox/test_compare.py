import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_api.grading import Comparison
from grpo_sandbox.compare import output_matches, value_matches

LINES, TOKENS, LCB = (Comparison(mode=mode) for mode in ("Lines", "Tokens", "LiveCodeBench"))
CLOSE = Comparison(float_tolerance=1e-6)

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)
modes = st.sampled_from([LINES, TOKENS, LCB, CLOSE])
words = st.text("ab01.-é", min_size=1, max_size=4).map(str.encode)
tables = st.lists(st.lists(words, min_size=1, max_size=3).map(b" ".join), min_size=1, max_size=5)
blanks = st.text(" \t\r", max_size=3).map(str.encode)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("ab\u2603", max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("actual", "expected", "lines", "tokens", "lcb"),
    [
        (b"1", b"1\n2\n3\n", False, False, False),
        (b"", b"\n2\n", False, False, False),
        (b"\n2", b"\n2\n", True, True, True),
        (b"2", b"\n2\n", False, True, True),
        (b"1\n9", b"1", False, False, False),
        (b"1\n\n9", b"1\n", False, False, False),
        (b"1\n\n9", b"1\n9", False, True, False),
        (b"1.0", b"1\n", False, False, True),
        (b"1  2", b"1 2", False, True, True),
        (b"a  b", b"a b", False, True, False),
        (b" *\n**", b"*\n**", False, True, True),
        (b"1 2", b"1\n2", False, True, False),
        (b"yes", b"YES", False, False, False),
        (b"1_0", b"10", False, False, False),
        (b"1e999999999999999999999", b"1", False, False, False),
        (b"50000000000000000001", b"50000000000000000000", False, False, False),
        (b"\xff \r\n\n", b"\xff", True, True, True),
        (b"\n", b"", True, True, True),
    ],
)
def test_each_mode_forgives_only_what_it_says(actual, expected, lines, tokens, lcb):
    assert [output_matches(actual, expected, how) for how in (LINES, TOKENS, LCB)] == [lines, tokens, lcb]


@pytest.mark.parametrize(
    ("actual", "expected", "matches"),
    [
        (b"0.3333333 x", b"0.333333333 x", True),
        (b"0.3334", b"0.3333", False),
        (b"1000000500", b"1000000000.0", True),
        (b"1000000001", b"1000000000", False),
        (b"2.000", b"2", True),
        (b"nan", b"0.5", False),
        (b"1e999", b"0.5", False),
        (b"0.5", b"1e999", False),
    ],
)
def test_tolerance_applies_only_where_a_fraction_is_expected(actual, expected, matches):
    assert output_matches(actual, expected, CLOSE) is matches


@seeded
@given(tables, modes, st.data())
def test_line_ends_and_trailing_blanks_never_matter(lines, how, data):
    padded = b"".join(line + data.draw(blanks) + b"\n" for line in lines) + data.draw(blanks)
    assert output_matches(padded, b"\n".join(lines), how)
    assert output_matches(b"\n".join(lines), padded, how)


@seeded
@given(tables, words, st.sampled_from([b" ", b"\n", b"\n\n"]), modes)
def test_a_missing_or_extra_word_always_matters(lines, word, gap, how):
    text = b"\n".join(lines)
    for longer in (text + gap + word, word + gap + text):
        assert not output_matches(text, longer, how)
        assert not output_matches(longer, text, how)


@seeded
@given(tables, modes, st.data())
def test_a_changed_character_always_matters(lines, how, data):
    text = b"\n".join(lines)
    at = data.draw(st.integers(0, len(text) - 1))
    assert not output_matches(text[:at] + b"X" + text[at + 1 :], text, how)


@seeded
@given(values, modes)
def test_a_value_matches_any_spelling_of_itself_and_not_its_wrapping(value, how):
    expected = json.dumps(value, indent=1, sort_keys=True, ensure_ascii=False).encode()
    assert value_matches(json.dumps(value).encode(), expected, how)
    assert not value_matches(json.dumps([value]).encode(), expected, how)


@pytest.mark.parametrize(
    ("actual", "expected", "how", "matches"),
    [
        (b"[1.0]", b"[1]", LINES, True),
        (b"[true]", b"[1]", LINES, False),
        (b"1", b"true", LCB, True),
        (b'"1"', b"1", LCB, False),
        (b"[1]", b"[1, 2]", LINES, False),
        (b'{"a": 1, "b": 2}', b'{"a": 1}', LINES, False),
        (b"[0.30000000000000004]", b"[0.3]", LINES, False),
        (b"[0.30000000000000004]", b"[0.3]", CLOSE, True),
        (b"NaN", b"0.3", CLOSE, False),
        (b"9" * 400, b"0.3", CLOSE, False),
        (b"9" * 5000, b"9" * 5000, LINES, True),
        (b"[" * 4000, b"[]", LINES, False),
        (b"\xff", b"1", LINES, False),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_values_are_compared_as_plain_json(actual, expected, how, matches):
    assert value_matches(actual, expected, how) is matches
