"""Marks replies with a judge. Whatever a reply does to keep it from a verdict earns the worst value."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from grpo_api.errors import Outage
from grpo_api.rewards import Reward
from grpo_api.service_keys import KeyName, KeyRef
from grpo_trainer.core.errors import RewardError
from grpo_trainer.data.cells import is_empty
from grpo_trainer.hosted import ChatReply, Refused, TimedOut, gather_watched, is_usable_key
from grpo_trainer.rewards.judge.client import Failure, Inquiry, JudgeClient
from grpo_trainer.rewards.judge.question import question_about
from grpo_trainer.rewards.judge.verdict import score_in
from grpo_trainer.rewards.samples import OUTAGE, GradingContext, Mark, Sample
from grpo_trainer.rewards.thinking import all_but_thinking
from grpo_trainer.runtime.outage_wait import OutageWait

logger = logging.getLogger(__name__)

FAILURES = ("judge_unreadable", "judge_rejections", "judge_timeouts")
EVENTS = (*FAILURES, "no_answer", "unreadable_gold")

# Too long, or stopped by a filter or a firewall. The others, such as 401 and 404, are never about a text.
_STATUSES_ABOUT_CONTENT = (400, 403, 406, 413, 422, 429, 451)


def _key(reward: Reward, context: GradingContext) -> str:
    key = context.service_keys.get(reward.key_ref or KeyRef("", KeyName.JUDGE), "")
    if (key or reward.secret_name) and not is_usable_key(key):
        raise RewardError(
            f"reward {reward.label}: the judge's key is not set, or is not one word of ASCII. Put it in the "
            f"Secret {reward.secret_name or 'of secretName'} under {KeyName.JUDGE}, or on this machine in "
            f"that variable. There, a second Secret's variable is {KeyName.JUDGE}_2."
        )
    return key


def _giving_up(reason: str) -> Outage:
    return Outage(f"{reason}. Gave up waiting. Check the reward's url, and that the endpoint runs.")


class Judge:
    """Make it, use it and close it on one event loop."""

    def __init__(self, reward: Reward, context: GradingContext) -> None:
        self._reward, self._context = reward, context
        self._client = JudgeClient(reward, _key(reward, context), context.retry_seconds)
        self._worst = 1.0 if reward.weight < 0 else 0.0

    async def close(self) -> None:
        await self._client.endpoint.aclose()

    def check(self) -> None:
        """Raises RewardError if the endpoint has refused the settings. Any thread may call it."""
        self._client.check()

    async def mark(self, samples: Sequence[Sample]) -> list[Mark]:
        """Waits while the endpoint is down. Raises Outage once the context's patience is used up."""
        inquiries: list[Inquiry] = []
        with OutageWait(self._context.on_wait, self._context.max_wait_seconds, _giving_up) as wait:
            work = (self._mark(sample, inquiries) for sample in samples)
            return await gather_watched(
                work, lambda: self._watch(inquiries, wait), self._context.retry_seconds
            )

    def _watch(self, inquiries: Sequence[Inquiry], wait: OutageWait) -> None:
        """Shows that the questions of one call are under way, and says why if they wait for the endpoint."""
        # Each request has a deadline, so a slow judge is no stall.
        self._context.on_progress()
        if outage := next((each.outage for each in inquiries if each.outage), None):
            wait.report(f"the judge of reward {self._reward.label} at {self._reward.url} is down: {outage}")
        else:
            wait.end()

    async def _mark(self, sample: Sample, inquiries: list[Inquiry]) -> Mark:
        column, reply = self._reward.column, all_but_thinking(sample)
        reference = sample.row[column] if column else None
        if column and is_empty(reference):
            return Mark(None, "unreadable_gold")
        if not reply:
            return Mark(self._worst, "no_answer")
        inquiry = Inquiry(question_about(self._reward.rubric or "", sample.prompt, reply, reference))
        inquiries.append(inquiry)
        result = await self._client.ask(inquiry)
        self._context.on_progress()
        if isinstance(result, ChatReply):
            return replace(self._of_reply(result, inquiry.question.label), costs=inquiry.costs)
        return replace(self._of_failure(result, sample), costs=inquiry.costs)

    def _of_reply(self, reply: ChatReply, label: str) -> Mark:
        if reply.finish_reason.startswith("content_filter"):
            return self._failed("judge_rejections", "was stopped by a content filter. Use one without it.")
        # Even after a verdict, since its number may be cut.
        if reply.finish_reason == "length":
            return self._failed("judge_unreadable", "ran out of tokens. Raise its maxCompletionTokens.")
        if (score := score_in(reply.text, label)) is None:
            fix = "Use a stronger model, or a rubric that asks for no format of its own."
            said = self._client.endpoint.quote(reply.text)
            return self._failed("judge_unreadable", f"gave no clear score. {fix}\nIt said: {said}")
        return Mark(score)

    def _of_failure(self, failure: Failure, sample: Sample) -> Mark:
        if isinstance(failure, TimedOut):
            fix = "Raise its timeoutSeconds, or lower its maxConcurrent."
            return self._failed("judge_timeouts", f"gave {failure}, but graded another reply. {fix}")
        if isinstance(failure, Refused) and failure.status in _STATUSES_ABOUT_CONTENT:
            cause = f"{failure}, but graded another reply. Check its context length and its content filter."
            said = "" if failure.status == 403 else f"\nIt said: {self._client.endpoint.quote(failure.said)}"
            return self._failed("judge_rejections", cause + said)
        place = f"{sample.place}: " if sample.place else ""
        logger.warning(
            "%sreward %s: the judge keeps failing on a reply: %s.", place, self._reward.label, failure
        )
        return OUTAGE

    def _failed(self, event: str, cause: str) -> Mark:
        return Mark(self._worst, event, detail=f"reward {self._reward.label}: the judge {cause}")
