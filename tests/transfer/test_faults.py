"""Mirrors that come late, restart, or meet damage."""

import asyncio
import json
import os
import threading

import pytest
import torch
from aiohttp import web
from transformers import AutoModelForCausalLM

from grpo_api.contract import ADAPTERS_FILE, PATCH_SHARE
from grpo_trainer.transfer.mirror import TransferError
from grpo_trainer.transfer.protocol import FILE_ROUTE, MANIFEST_ROUTE, PATCH_ROUTE
from grpo_trainer.transfer.source import WeightSource
from transfer.link import Link, bits_in, bits_of, body_of, linked, nudge

WEIGHTS = "model.safetensors"


class World(Link):
    """A learner at version 0, and a mirror of it that has pulled nothing."""

    def __init__(self, root, start):
        torch.manual_seed(0)
        self.model, self.folder, self.version = (
            AutoModelForCausalLM.from_pretrained(start),
            root / "mirror",
            0,
        )
        super().__init__(WeightSource(self.model, torch.bfloat16, root / "source", start))
        self.source.publish(0)
        self.server = self.mirror(self.folder)

    def step(self, count=1):
        sent = 0
        for _ in range(count):
            nudge(self.model)
            self.version += 1
            sent += self.source.publish(self.version)
        return sent

    def catch_up(self):
        """Pulls, checks the result, and returns the files that came whole."""
        assert self.pull(self.server) == self.version
        assert bits_in(self.folder) == bits_of(self.model)
        return self.whole_files

    def meddle_once(self, route, change):
        async def meddle(request, reply):
            if (request.path, request.query.get("name")) != (route, WEIGHTS):
                return reply
            self.meddle = None
            return await change(request, reply)

        self.meddle = meddle


@pytest.fixture
def world(tmp_path, tiny_model):
    world = World(tmp_path, tiny_model)
    yield world
    world.close()


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[20] ^= 1
    file.write_bytes(content)


def test_current_mirror_pulls_nothing(world):
    world.catch_up()
    assert (world.catch_up(), world.sent) == ([], [])


def test_mirror_that_is_behind_applies_each_patch(world):
    world.catch_up()
    promised = world.step(3)
    assert (world.catch_up(), world.sent_bytes) == ([], promised)


def test_patches_stay_within_their_budget_and_a_mirror_beyond_them_pulls_the_file(world, tmp_path):
    world.catch_up()
    made, budget = world.step(20), PATCH_SHARE * (world.folder / WEIGHTS).stat().st_size
    kept = sum(file.stat().st_size for file in (tmp_path / "source/patches").iterdir())
    assert budget / 2 < kept <= budget < made
    assert world.catch_up() == [WEIGHTS]


def test_restarted_mirror_with_an_intact_folder_pulls_only_changes(world):
    world.catch_up()
    promised, world.server = world.step(2), world.mirror(world.folder)
    assert (world.catch_up(), world.sent_bytes) == ([], promised)


def test_same_version_of_another_attempt_is_not_trusted(world, tmp_path, tiny_model):
    world.step()
    world.catch_up()
    nudge(world.model)
    world.source = WeightSource(world.model, torch.bfloat16, tmp_path / "source", tiny_model)
    world.source.publish(world.version)
    assert world.catch_up() == [WEIGHTS]
    assert list((tmp_path / "source/patches").iterdir()) == []


def test_leftovers_are_removed_and_links_are_not_followed(world, tmp_path):
    (outside := tmp_path / "outside").write_text("untouched")
    (world.folder / "config.json").mkdir(parents=True)
    for name in ("model-00002.safetensors", ADAPTERS_FILE, "tokenizer.json", "config.json/inner"):
        (world.folder / name).write_text("old")
    (world.folder / WEIGHTS).symlink_to(outside)
    (world.folder / "up").symlink_to(tmp_path)
    assert world.catch_up() == sorted(file.name for file in world.folder.iterdir())
    assert outside.read_text() == "untouched"


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("damage", [flip_a_bit, os.unlink, lambda file: os.truncate(file, 100)])
def test_damaged_file_is_pulled_again(world, damage, steps):
    world.catch_up()
    world.step(steps)
    assert bits_in(world.folder)
    damage(world.folder / WEIGHTS)
    assert world.catch_up() == [WEIGHTS]


@pytest.mark.parametrize(
    "damage",
    [
        lambda body: body[:-1] + bytes([body[-1] ^ 1]),
        lambda body: body[:-3],
        lambda _: b"",
        lambda _: b"x" * 99,
    ],
    ids=["a bit", "cut", "empty", "noise"],
)
def test_damaged_patch_is_made_good_by_the_whole_file(world, damage):
    async def damaged(request, reply):
        return web.Response(body=damage(body_of(reply)), headers=reply.headers)

    world.catch_up()
    world.step()
    world.meddle_once(PATCH_ROUTE, damaged)
    assert world.catch_up() == [WEIGHTS]


def test_damage_on_the_learners_disk_is_never_accepted_and_the_next_version_mends_it(world, tmp_path):
    flip_a_bit(tmp_path / "source/model" / WEIGHTS)
    with pytest.raises(TransferError, match=f"{WEIGHTS} does not match its checksum in version 0"):
        world.pull(world.server)
    world.step()
    world.catch_up()


def test_download_torn_by_three_versions_converges_by_patches(world):
    async def torn(request, reply):
        body = b""
        for quarter in range(4):
            world.step(min(quarter, 1))
            now = body_of(reply)
            body += now[len(body) : len(now) * (quarter + 1) // 4]
        return web.Response(body=body, headers=reply.headers)

    world.meddle_once(FILE_ROUTE, torn)
    assert (world.pull(world.server), world.whole_files.count(WEIGHTS)) == (3, 1)
    assert bits_in(world.folder) == bits_of(world.model)


def test_newcomer_waits_for_the_version_of_which_it_has_got_a_part(tmp_path, tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    source = WeightSource(model, torch.bfloat16, tmp_path / "source", tiny_model, shard_bytes=2**16)
    source.publish(0)
    nudge(model)
    asked, has_waited, pulls = [], threading.Event(), []

    async def count(request, reply):
        asked.append(request.path)
        if asked.count(MANIFEST_ROUTE) == 3:
            has_waited.set()
        return reply

    class Slow(torch.nn.Parameter):
        """The last tensor, which is read when the first files have been overwritten."""

        def detach(self):
            if armed:
                armed.clear()
                pulls.append(link.loop.start(link.mirror(tmp_path / "mirror").pull()))
                assert has_waited.wait(30)
            return self.data

    armed = []
    model.model.norm.weight = Slow(model.model.norm.weight.data)
    with linked(source) as link:
        link.meddle = count
        armed.append(True)
        source.publish(1)
        assert pulls[0].result(30) == 1
        assert len(link.whole_files) == len(set(link.whole_files))
    assert bits_in(tmp_path / "mirror") == bits_of(model)


@pytest.mark.parametrize("ending", ["cancelled", "cut off"])
@pytest.mark.parametrize("route", [FILE_ROUTE, PATCH_ROUTE])
def test_pull_that_ends_halfway_can_be_repeated(world, route, ending):
    is_halfway = threading.Event()

    async def half(request, reply):
        body, stream = body_of(reply), web.StreamResponse(headers=reply.headers)
        stream.content_length = len(body)
        await stream.prepare(request)
        before = world.folder.joinpath(WEIGHTS).read_bytes() if route == PATCH_ROUTE else b""
        await stream.write(body[: len(body) // 2])
        while not (file := world.folder / WEIGHTS).exists() or file.read_bytes() == before:
            await asyncio.sleep(0.01)
        is_halfway.set()
        if ending == "cancelled":
            await asyncio.sleep(60)
        request.transport.close()
        return stream

    if route == PATCH_ROUTE:
        world.catch_up()
    world.step()
    world.meddle_once(route, half)
    pull = world.loop.start(world.server.pull())
    assert is_halfway.wait(30)
    if ending == "cancelled":
        assert pull.cancel()
    else:
        assert isinstance(pull.exception(30), TransferError)
    world.step()
    assert (WEIGHTS in world.catch_up()) == (route == FILE_ROUTE)


def test_source_with_nothing_yet_or_out_of_reach_says_so(world, tmp_path, tiny_model):
    world.source = WeightSource(world.model, torch.bfloat16, tmp_path / "source", tiny_model)
    with pytest.raises(TransferError, match="published no weights yet"):
        world.pull(world.server)
    world.loop.wait(world.runner.cleanup())
    with pytest.raises(TransferError, match=f"cannot be pulled from {world.url}"):
        world.pull(world.server)


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "{root}/outside", "", "a\0"])
def test_name_that_leaves_the_folder_is_refused_by_both_sides(world, tmp_path, name):
    async def status():
        async with world.session.get(world.url + FILE_ROUTE, params={"name": name}) as reply:
            return reply.status

    async def renamed(request, reply):
        return web.json_response(json.loads(reply.text) | {"checksums": {name: "0"}})

    name = name.format(root=tmp_path)
    for outside in (tmp_path / "outside", tmp_path / "source/outside"):
        outside.write_text("private")
    assert world.loop.wait(status()) == 404
    world.meddle = renamed
    with pytest.raises(TransferError, match="names no file inside"):
        world.pull(world.server)
