"""Environments and workflows as users write them."""

import asyncio
import random
import threading
import time

from grpo_trainer.environments import Transition
from grpo_trainer.workflows import Outcome

CLOSED = []
RELEASE = threading.Event()


class Corridor:
    """Each step to the right pays 1, and the third ends it."""

    instruction, actions = "Walk.", ("Left", "Right")

    def reset(self, seed):
        self.place = 0
        return "At 0"

    def step(self, action):
        before, self.place = self.place, max(0, self.place + (1 if action == "Right" else -1))
        has_arrived = self.place == 3
        return Transition(
            f"At {self.place}",
            float(action == "Right"),
            has_arrived,
            has_arrived,
            is_effective=self.place != before,
        )

    def close(self):
        CLOSED.append(self)


class Troubled(Corridor):
    """What goes wrong follows from the seed."""

    def reset(self, seed):
        self.trouble = ["none", "raise", "block", "spin", "nan"][seed % 5]
        return super().reset(seed)

    def step(self, action):
        if self.trouble == "raise":
            raise KeyError("the door is locked")
        if self.trouble == "block":
            RELEASE.wait(20)
        while self.trouble == "spin":
            pass
        return Transition("", float("nan")) if self.trouble == "nan" else super().step(action)


class Unseeded(Corridor):
    def reset(self, seed):
        return super().reset(seed) + str(random.random())


async def ask(caller, messages, **options):
    completion = await caller.client.chat.completions.create(model="policy", messages=messages, **options)
    return completion.choices[0].message.content


async def chat(task):
    """One to three steps, each rewarded for its letters."""
    messages, rewards = task.messages, []
    for _ in range(1 + task.seed % 3):
        reply = await ask(task, messages)
        rewards.append(sum(map(str.isalpha, reply)) / 10)
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "More."}]
    return Outcome({task: rewards}, is_success=rewards[-1] > 0.5, metrics={"turns": len(rewards)})


async def troubled(task):
    await ask(task, [{"role": "user", "content": "Hi"}])
    match task.row["trouble"]:
        case "raise":
            raise KeyError("no such tool")
        case "away":
            raise ConnectionRefusedError
        case "exit":
            raise SystemExit(3)
        case "wait":
            await asyncio.sleep(1000)
        case "block":
            time.sleep(2.5)
        case "overflow":
            await ask(task, [{"role": "user", "content": "x" * 1000}])
        case "text":
            return "good"
        case "none":
            return None
    return task.seed % 100 / 100


def not_async(task):
    return 1


class Briefed(Corridor):
    def reset(self, seed):
        self.instruction = f"Walk corridor {seed}."
        return super().reset(seed)


async def programming(task):
    await ask(task, task.messages)
    return await task.grade(task.row["reply"])


class Cased(Corridor):
    actions = ("Right", "RIGHT")


class Locked(Corridor):
    """Every third puzzle cannot start."""

    def reset(self, seed):
        if seed % 3 == 1:
            raise KeyError("the door is locked")
        return super().reset(seed)


def number(completions, **_):
    texts = [each[0]["content"] for each in completions]
    if "away" in texts:
        raise ConnectionRefusedError
    return [float(text) for text in texts]


def number_or_none(completions, **_):
    texts = [each[0]["content"] for each in completions]
    return [float(text) if text.lstrip("-").isdigit() else None for text in texts]


class Secretive(Corridor):
    def reset(self, seed):
        self.seed, self.secret = seed, seed % 3
        return super().reset(seed)


class Dicey(Corridor):
    def reset(self, seed):
        self.dice = random.Random(seed)
        return super().reset(seed)


class Remote(Corridor):
    def step(self, action):
        return asyncio.run(asyncio.sleep(0, super().step(action)))
