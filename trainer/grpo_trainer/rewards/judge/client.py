"""Gets the judge's answer to one question, and tells the endpoint's faults from the question's.

Endpoints word their errors in many ways, so no wording decides. When a question fails, a harmless one is
asked, the control. If that is refused, the settings are wrong. If it fails, the endpoint is down. If it is
answered, time after time, the fault is with the question.
"""

import asyncio
import random
import re
import time
from collections import Counter
from dataclasses import dataclass, field

from grpo_api.base import Json
from grpo_api.rewards import DEFAULT_JUDGE_CONCURRENCY, DEFAULT_JUDGE_SECONDS, DEFAULT_JUDGE_TOKENS, Reward
from grpo_api.service_keys import KeyName
from grpo_trainer.core.errors import RewardError
from grpo_trainer.hosted import BadAddress, Busy, ChatEndpoint, ChatReply, Refused, TimedOut, Unavailable
from grpo_trainer.rewards.judge.question import Question, question_about

COSTS = ("judge_prompt_tokens", "judge_completion_tokens", "judge_retries")

Failure = Refused | Unavailable

_FAILURES_BEFORE_CONTROL = {Refused: 1, TimedOut: 1, Unavailable: 4, Busy: 10}
_ANSWERED_CONTROLS = {Refused: 2, TimedOut: 3, Unavailable: 3, Busy: 3}
"""How often in a row a question must fail in this way, while the control does not, to be given up."""
_MOST_OUTAGES = 3
"""A question after which the endpoint has gone away so often may be what brings it down."""
_REFUSAL_GRACE = 120
"""In first pauses, so a minute. An endpoint that has worked may refuse all for a while as it is deployed."""
_NAMES_TEMPERATURE = re.compile("['`]temperature['`](?!:)")
_MAX_DOUBLINGS = 10
_LONGEST_PAUSE_SECONDS, _LONGEST_ASKED_PAUSE_SECONDS = 30, 120


@dataclass
class Inquiry:
    """One question on its way to an answer."""

    question: Question
    outage: Unavailable | None = None
    """It is set while the question waits for an endpoint that is down."""
    costs: Counter[str] = field(default_factory=Counter)


def _pause(failure: Failure, failures: int, first_seconds: float) -> float:
    own = min(first_seconds * 2.0 ** min(failures - 1, _MAX_DOUBLINGS), _LONGEST_PAUSE_SECONDS)
    asked = min(failure.seconds, _LONGEST_ASKED_PAUSE_SECONDS) if isinstance(failure, Busy) else 0
    # A generator of its own, as the global one is seeded and saved with the run.
    return max(own, asked) * random.SystemRandom().uniform(1, 1.25)


class JudgeClient:
    """Make it, use it and close it on one event loop."""

    def __init__(self, reward: Reward, key: str, retry_seconds: float) -> None:
        self._reward, self._has_key, self._retry_seconds = reward, bool(key), retry_seconds
        self.endpoint = ChatEndpoint(reward.url or "", key, reward.timeout_seconds or DEFAULT_JUDGE_SECONDS)
        self._slots = asyncio.Semaphore(reward.max_concurrent or DEFAULT_JUDGE_CONCURRENCY)
        self._defaults: Json = {"temperature": 0}
        if "max_tokens" not in (reward.request_args or {}):
            self._defaults["max_completion_tokens"] = reward.max_completion_tokens or DEFAULT_JUDGE_TOKENS
        self._control = question_about(
            reward.rubric or "", [{"role": "user", "content": "What is 1 + 1?"}], "2", None
        )
        self._control_lock, self._controls_begun = asyncio.Lock(), 0
        self._last_control: tuple[int, Unavailable | None] = (0, None)
        """Its number, and how it failed."""
        self._refusal: str | None = None
        self._has_worked = False
        self._refused_since: float | None = None

    def check(self) -> None:
        """Raises RewardError if the endpoint has refused the settings. Any thread may call it."""
        if self._refusal:
            raise RewardError(self._refusal)

    async def ask(self, inquiry: Inquiry) -> ChatReply | Failure:
        """Waits for as long as the endpoint is down. A Failure is one that only this question meets."""
        # The slot is held through the pauses, so that an endpoint in trouble gets fewer requests.
        async with self._slots:
            failures, outages, answered = 0, 0, Counter[type[Failure]]()
            while not isinstance(result := await self._try(inquiry.question, inquiry.costs), ChatReply):
                failures, kind = failures + 1, type(result)
                if failures >= _FAILURES_BEFORE_CONTROL[kind]:
                    outage = await self._wait_for_control(inquiry, failures)
                    answered = Counter() if outage else answered + Counter([kind])
                    outages += outage is not None and not isinstance(outage, Busy)
                    if answered[kind] >= _ANSWERED_CONTROLS[kind]:
                        break
                    if outages >= _MOST_OUTAGES:
                        return Unavailable(f"it went away {outages} times")
                inquiry.costs["judge_retries"] += 1
                await asyncio.sleep(_pause(result, failures, self._retry_seconds))
            return result

    async def _wait_for_control(self, inquiry: Inquiry, failures: int) -> Unavailable | None:
        """Sends only the control, until it is answered. Returns how it last failed, if it did."""
        last = None
        while outage := await self._outage(inquiry.costs):
            has_lasted = failures >= _FAILURES_BEFORE_CONTROL[type(outage)]
            inquiry.outage, last = outage if has_lasted else None, outage
            inquiry.costs["judge_retries"] += 1
            await asyncio.sleep(_pause(outage, failures := failures + 1, self._retry_seconds))
        inquiry.outage = None
        return last

    def _as_outage(self, refusal: Refused) -> Unavailable:
        """Takes a refusal of the control. Raises RewardError unless it may yet pass."""
        self._refused_since = since = self._refused_since or time.monotonic()
        if self._has_worked and time.monotonic() - since < _REFUSAL_GRACE * self._retry_seconds:
            return Unavailable(f"it {refusal}")
        self._refusal = self._explain(refusal)
        raise RewardError(self._refusal)

    async def _outage(self, costs: Counter[str]) -> Unavailable | None:
        """Tells how a control that begins after this call fails. Those who call together share one."""
        begun_before = self._controls_begun
        async with self._control_lock:
            if self._last_control[0] <= begun_before:
                self._controls_begun += 1
                result = await self._try(self._control, costs)
                if isinstance(result, Refused):
                    result = self._as_outage(result)
                self._last_control = self._controls_begun, result if isinstance(result, Unavailable) else None
            return self._last_control[1]

    async def _try(self, question: Question, costs: Counter[str]) -> ChatReply | Failure:
        self.check()
        own = self._reward.request_args or {}
        request = self._defaults | own | {"model": self._reward.model, "messages": question.messages}
        try:
            reply = await self.endpoint.complete(request)
        except BadAddress:
            self._refusal = f"reward {self._reward.label}: url is not an address. Check its host and port."
            raise RewardError(self._refusal) from None
        except Unavailable as failure:
            return failure
        except Refused as failure:
            # OpenAI's reasoning models take no temperature but their own.
            is_ours = "temperature" in request and "temperature" not in own
            if is_ours and failure.status == 400 and _NAMES_TEMPERATURE.search(failure.said):
                self._defaults.pop("temperature", None)
                return await self._try(question, costs)
            return failure
        self._has_worked, self._refused_since = True, None
        costs.update(judge_prompt_tokens=reply.prompt_tokens, judge_completion_tokens=reply.completion_tokens)
        return reply

    def _explain(self, refusal: Refused) -> str:
        reward, said = self._reward, f"It said: {self.endpoint.quote(refusal.said)}"
        if refusal.status in (401, 403) and self._has_key:  # what it said may quote a part of the key
            fix = f"Put a key that may use {reward.model} in {KeyName.JUDGE}"
            fix += f" of the Secret {reward.secret_name}." if reward.secret_name else "."
        elif refusal.status in (401, 403):
            fix = f"It got no key. Set the reward's secretName to a Secret that holds {KeyName.JUDGE}."
        elif refusal.status in (402, 429):
            fix = f"Check the account's credit and limits. {said}"
        elif refusal.status in (400, 413, 422):
            fix = f"Check the reward's model ({reward.model}), maxCompletionTokens and requestArgs. {said}"
        else:
            fix = f"Check the reward's model ({reward.model}), and that its url ends as in /v1. {said}"
        return f"reward {reward.label}: the judge at {reward.url} {refusal}. {fix}"
