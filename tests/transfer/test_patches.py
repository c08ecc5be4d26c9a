import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_trainer.transfer import patches
from grpo_trainer.transfer.patches import HEADER_BYTES, PIECE_BYTES, BadPatch, Header

seeded = settings(derandomize=True, deadline=None, max_examples=100)


def apply(file, record):
    patches.apply(file, Header.parse(record[:HEADER_BYTES]), record[HEADER_BYTES:])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("patches") / "file"


@seeded
@given(
    width=st.sampled_from([1, 2, 4, 8]),
    count=st.integers(1, 70_000),
    share=st.sampled_from([0, 1e-4, 0.03, 1]),
    around=st.binary(max_size=9),
    seed=st.integers(0, 2**32),
)
def test_record_turns_any_mix_of_old_and_new_into_new(file, width, count, share, around, seed):
    random = np.random.default_rng(seed)
    old, other = (np.frombuffer(random.bytes(count * width), f"<u{width}") for _ in range(2))
    new = np.where(random.random(count) < share, other, old)
    torn = np.where(random.random(count * width) < 0.5, old.view(np.uint8), new.view(np.uint8))
    record = patches.encode(len(around), old.tobytes(), memoryview(new.tobytes()), width)
    assert bool(record) == (old != new).any()
    for start in (old, torn, new):
        file.write_bytes(around + start.tobytes() + around)
        if record:
            apply(file, record)
        assert file.read_bytes() == around + new.tobytes() + around


@seeded
@given(damage=st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=4))
def test_damaged_record_is_refused_or_stays_within_the_file(file, damage):
    record = bytearray(patches.encode(8, bytes(64), memoryview(bytes([0, 0, 1, 2] * 16)), 2))
    for place, value in damage:
        record[place % len(record)] = value
    file.write_bytes(bytes(80))
    try:
        apply(file, bytes(record))
    except BadPatch:
        assert file.read_bytes() == bytes(80)
    assert file.stat().st_size == 80


def test_last_value_of_a_piece_beyond_four_gibibytes_is_reached(tmp_path):
    offset, file = 5 * 2**30, tmp_path / "sparse"
    with file.open("w+b", buffering=0) as stream:
        stream.truncate(offset + PIECE_BYTES)
        new = bytes(PIECE_BYTES - 2) + b"ok"
        apply(file, patches.encode(offset, bytes(PIECE_BYTES), memoryview(new), 2))
        stream.seek(offset)
        assert stream.read() == new
    file.unlink()


def test_changed_value_of_16_bits_costs_at_most_three_and_a_half_bytes_even_if_it_is_noise():
    random = np.random.default_rng(0)
    old = np.frombuffer(random.bytes(2**20), np.uint16)
    is_changed = random.random(len(old)) < 0.02
    record = patches.encode(0, old.tobytes(), memoryview((old + is_changed).tobytes()), 2)
    assert len(record) < 3.5 * is_changed.sum()
