"""Saves of two pods, made of bytes that tell who wrote them. As a program, it saves until it is killed."""

import itertools
import os
import random
import sys
import tempfile
from pathlib import Path

from grpo_api.object_storage import settings_in
from grpo_trainer.storage.objects.access import Access
from grpo_trainer.storage.objects.bucket import Bucket
from grpo_trainer.storage.objects.run_store import RunStore
from grpo_trainer.storage.objects.stored_folder import StoredFolder
from support.runs import make_spec

SPEC = make_spec(checkpoints={"keep": 2})
SHARES = ("state/__0_0.distcp", "state/__1_0.distcp")


def bucket(url, env, **options):
    return Bucket(url, Access(settings_in(env), **{"wait_seconds": 60} | options))


def pod(url, env, scratch, attempt, spec=SPEC, **options):
    """A folder that shares nothing with any other."""
    access = Access(settings_in(env), **{"wait_seconds": 60} | options)
    return StoredFolder(RunStore(url, Path(tempfile.mkdtemp(dir=scratch)), access), attempt, spec)


def taken_over(*arguments, **options):
    folder = pod(*arguments, **options)
    folder.claim()
    return folder, folder.take_over()


def content(name, step, attempt, size=64):
    label = f"{attempt:04d} {step} {name} ".encode()
    return label + random.Random(label).randbytes(size)


def stage(folder, step, names, size=64):
    staged = folder.staging / f"checkpoint-{step}"
    for name in names:
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).write_bytes(content(name, step, folder.attempt, size))
    return staged


def save(first, step, second=None, size=64, **options):
    first.log_metrics(step, {"loss": first.attempt})
    second = second or first
    sizes = second.hand_over(stage(second, step, SHARES[1:], size), step, SHARES[1:])
    staged = stage(first, step, [SHARES[0], "state/.metadata", "export/model.safetensors"])
    first.commit(staged, step, 1000, sizes | first.hand_over(staged, step, SHARES[:1]), **options)


def author(folder, checkpoint, size=64):
    """The attempt that wrote every byte of the checkpoint."""
    local = folder.local_copy(checkpoint)
    attempt = int((local.path / SHARES[0]).read_bytes()[:4])
    for name, length in ((SHARES[0], 64), (SHARES[1], size), ("state/.metadata", 64)):
        assert (local.path / name).read_bytes() == content(name, checkpoint.step, attempt, length), name
    return attempt


if __name__ == "__main__":
    url, scratch, number, size = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    leader, resumed = taken_over(url, os.environ, scratch, number)
    peer = pod(url, os.environ, scratch, number)
    for next_step in itertools.count(resumed.step + 1 if resumed else 1):
        save(leader, next_step, peer, size)
        print(next_step, flush=True)
