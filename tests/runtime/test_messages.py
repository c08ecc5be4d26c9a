"""What ranks send each other."""

import pickle
from array import array
from collections import Counter, defaultdict
from datetime import UTC, datetime
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_api.findings import Finding
from grpo_trainer.core.episode import Episode, Trajectory, Turn
from grpo_trainer.core.rollout import Rollout
from grpo_trainer.rewards.mishaps import Tally
from grpo_trainer.rewards.samples import Grade, Mark
from grpo_trainer.runtime.messages import decode, encode
from grpo_trainer.storage.run_folder import Checkpoint

LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary()
KEYS = st.integers() | st.text() | st.tuples(st.integers(), st.text())
DATA = st.recursive(
    LEAVES, lambda of: st.lists(of) | st.tuples(of, of) | st.dictionaries(KEYS, of), max_leaves=8
)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(DATA)
def test_plain_data_arrives_as_it_was(value):
    assert repr(decode(encode(value))) == repr(value)


STEP = Turn(
    [{"role": "user", "content": "é"}], array("i", [1]), False, "\ud83d", array("i"), array("f", [-0.1])
)


@pytest.mark.parametrize(
    "value",
    [
        Episode("t", "lake", 1, 2, [Trajectory("agent", [STEP], 1.0)], "Done", metrics={"actions": 2.0}),
        (3, (7, Rollout([1], array("i", [2]), array("d", [-0.1]), 0, 0))),
        (None, range(3)),
        Grade((Mark(None, "outages", leaves_group=True), Mark(0.5)), 3, 12),
        Tally("mine", 4, Counter(reward_errors=1), 1, Mark(0.0, detail="it broke")),
        Checkpoint(Path("/volume/step-2"), 2, 4),
        Finding(reason="Diverged", message="NaN", since_step=3),
        [{1, 2}, frozenset("a"), datetime(2026, 1, 1, tzinfo=UTC), -(2**70), (), [[]]],
    ],
    ids=lambda value: type(value).__name__,
)
def test_records_arrive_as_they_were(value):
    assert repr(decode(encode(value))) == repr(value)


@pytest.mark.parametrize(
    "sent", [np.arange(6, dtype=np.int32).reshape(2, 3).T, np.float32([]), np.array(0.5)]
)
def test_array_arrives_writable_with_its_shape_and_type(sent):
    arrived = decode(encode(sent))
    assert (arrived.tolist(), arrived.dtype, arrived.flags.writeable) == (sent.tolist(), sent.dtype, True)


def test_users_numbers_and_containers_arrive_plain():
    sent = [
        np.float32(0.5),
        np.float64(1),
        np.bool_(True),
        np.str_("a"),
        HTTPStatus.OK,
        defaultdict(int, a=1),
    ]
    assert repr(decode(encode(sent))) == "[0.5, 1.0, True, 'a', 200, {'a': 1}]"


@pytest.mark.parametrize(
    "value", [Decimal(1), print, np.array([None])], ids=["object", "function", "objects"]
)
def test_anything_else_is_refused_by_the_sender_or_sent_as_text(value):
    with pytest.raises(TypeError, match="cannot be sent to another rank"):
        encode([value])
    assert decode(encode([value], unknown=str)) == [str(value)]


@pytest.mark.parametrize("tag", ["dataclass", "model", "enum", "namedtuple"])
@pytest.mark.parametrize(
    "name",
    [
        "builtins:print",
        "this:s",
        "grpo_trainer.storage.run_folder:Path",
        "grpo_trainer.storage.run_folder:RunFolder",
    ],
)
def test_message_can_name_nothing_but_our_records(tag, name, capsys):
    with pytest.raises(ValueError, match="none of our records"):
        decode(msgpack.packb([msgpack.ExtType(0, tag.encode()), name, "called"]))
    assert capsys.readouterr().out == ""


def test_pickle_is_no_message():
    with pytest.raises(msgpack.ExtraData):
        decode(pickle.dumps([1]))
