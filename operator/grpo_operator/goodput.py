"""Counts the time in which a run's training pods have nodes, and says what it went into.

The whole comes from the pods' times. Kept steps, redone steps and saves come from rank 0's timesheet, which
covers all attempts, so a poll that was missed loses nothing. Without a timesheet, time is booked to what the
run was last seen doing, until the next one corrects that. The status holds the parts up to one moment, and
the part that accrues since, so it needs no write of its own while that stays the same.
"""

from datetime import datetime

from grpo_api.goodput import Gap, Goodput, Part, Parts, Timesheet, estimated
from grpo_api.reports import ProgressReport
from grpo_api.status import Status
from grpo_operator import attempts, training
from grpo_operator.draft import Draft
from grpo_operator.stays import LONGEST_GUESS, Stay, stay_of


def _seconds_held(stays: list[Stay], since: datetime, until: datetime) -> float:
    """The time in which at least one pod had a node."""
    seconds = 0.0
    for stay in sorted(stays, key=lambda stay: stay.start):
        seconds += stay.seconds_between(since, until)
        since = max(since, min(stay.end or until, until))
    return seconds


def _first(draft: Draft, stays: list[Stay]) -> Goodput | None:
    """A run that began under an operator that did not count starts from an estimate."""
    stored = draft.stored
    if (earlier := stored.goodput_at(draft.now)) and stored.attempt:
        accruing = "Kept" if stored.phase == "Running" else None
        return earlier.model_copy(update={"attempt": stored.attempt.number, "accruing": accruing})
    return Goodput(count_time=min(stay.start for stay in stays)) if stays else None


def _booked(old: Goodput, stays: list[Stay], now: datetime) -> Goodput:
    """Adds the time since the last count to what was accruing, and that of a new attempt to its start-up."""
    since, gap = old.count_time, old.gap
    if old.accruing and not any(stay.covers(since) for stay in stays):
        end = now
        if now - since > LONGEST_GUESS:
            # Steps are counted with each heartbeat, and the next trainer knows when they ended.
            end = since if old.accruing == "Kept" else since + LONGEST_GUESS
            gap = Gap(start_time=end, end_time=now)
        stays = [*stays, Stay(old.attempt, since, end)]
    newer = [stay for stay in stays if stay.attempt > old.attempt]
    turn = min([now, *(max(stay.start, since) for stay in newer)])
    new = old.with_more(old.accruing or "StartUp", _seconds_held(stays, since, turn))
    new = new.with_more("StartUp", _seconds_held(stays, turn, now))
    fields = {"attempt": max(stay.attempt for stay in newer), "accruing": "StartUp"} if newer else {}
    return new.model_copy(update={"count_time": now, "gap": gap, **fields})


def _by_timesheet(booked: Goodput, sheet: Timesheet, stays: list[Stay]) -> Goodput:
    """What the timesheet lacks is start-up if it came before an attempt's first step, and else a stall."""
    whole, start_up, gap = booked.allocated_seconds, booked.start_up_seconds, booked.gap
    if gap and sheet.earlier_end_time and gap.start_time < sheet.earlier_end_time <= gap.end_time:
        whole += (sheet.earlier_end_time - gap.start_time).total_seconds()
    if booked.accruing == "StartUp" and sheet.training_start_time:
        own = [stay for stay in stays if stay.attempt == booked.attempt]
        start_up -= _seconds_held(own, sheet.training_start_time, booked.count_time)
    rest = whole - sheet.kept_seconds - sheet.redone_seconds - sheet.save_seconds
    # An attempt may have trained without ever being seen to.
    start_up = max(min(start_up, rest - sheet.stall_seconds), sheet.start_up_seconds)
    parts: Parts = sheet.parts() | {"StartUp": start_up, "Stalls": max(rest - start_up, sheet.stall_seconds)}
    return booked.with_parts(parts, unsaved=sheet.unsaved_seconds).model_copy(update={"gap": None})


def _by_activities(booked: Goodput, report: ProgressReport) -> Goodput:
    """For an older image, which keeps no timesheet. The step under way counts as redone until it ends."""
    known, rest = estimated(report.progress.seconds), booked.allocated_seconds - booked.stall_seconds
    rest -= known["Kept"] + known["Saves"]
    start_up = max(min(booked.start_up_seconds, rest), known["StartUp"])
    parts: Parts = known | {"StartUp": start_up, "Stalls": booked.stall_seconds, "Redone": rest - start_up}
    return booked.with_parts(parts, unsaved=0)


def _has_begun(report: ProgressReport) -> bool:
    sheet = report.timesheet
    return sheet.training_start_time is not None if sheet else report.progress.activity != "loading"


def _ending(status: Status) -> str | None:
    """The reason for which the newest attempt has ended, if it has."""
    if trained := status.condition("Trained"):
        return trained.reason
    ended = status.current_interruption
    return ended.reason if ended else None


def _doing(draft: Draft, was: Part | None, report: ProgressReport | None) -> Part:
    if was in ("StartUp", None) and not (report and _has_begun(report)):
        return "StartUp"
    if reason := _ending(draft.status):
        return "Saves" if was == "Saves" or training.may_be_saving(draft, reason) else "Stalls"
    if report is None:
        return "Kept" if draft.observed.newer_report else "Stalls"
    is_stalled = report.progress.waiting_for or report.idle_seconds > draft.spec.stalls.after_seconds
    return "Stalls" if is_stalled else "Kept"


def _is_written_anyway(old: Status, new: Status) -> bool:
    def told(status: Status) -> object:
        return status.phase, status.attempt, status.saved_step, status.progress and status.progress.step

    return told(old) != told(new) or old.last_interruption != new.last_interruption


def count(draft: Draft) -> None:
    """Comes last in a plan. Counting ends with training, so it misses the last pods' grace period."""
    status, stays = draft.status, list(filter(None, map(stay_of, draft.observed.pods("trainer"))))
    if draft.stored.training_end_time or (attempt := status.attempt) is None:
        return
    if (old := status.goodput or _first(draft, stays)) is None:
        return
    new = _booked(old, stays, max(draft.now, old.count_time))  # the last leader's clock may have been ahead
    is_own = new.attempt == attempt.number
    report = attempts.latest_report(attempt, draft.observed) if is_own else None
    if report and report.timesheet:
        new = _by_timesheet(new, report.timesheet, stays)
    elif report and report.progress.seconds and _has_begun(report):
        new = _by_activities(new, report)
    # Until the newest attempt has a node, any pods are of one that has ended.
    doing = _doing(draft, new.accruing, report) if is_own else new.accruing
    if reason := _ending(status) if is_own else None:
        has_last_word = report is not None and report is not draft.observed.report
        is_saved = reason == "Complete" or (doing == "Saves" and not has_last_word)
        lost = 0 if is_saved else new.unsaved_seconds
        parts: Parts = new.parts() | {"Kept": new.kept_seconds - lost, "Redone": new.redone_seconds + lost}
        new = new.with_parts(parts, unsaved=0)
    is_held = any(stay.end is None for stay in stays) and not status.training_end_time
    new = new.model_copy(update={"accruing": doing if is_held else None})
    has_turned = (new.accruing, new.attempt) != (old.accruing, old.attempt) or status.goodput is None
    if has_turned or _is_written_anyway(draft.stored, status):
        draft.set(goodput=new)


def released(goodput: Goodput | None, now: datetime, *, was_killed: bool) -> Goodput | None:
    """Of a `grpo run` whose processes have all ended: just now, with a save, or at some unknown time."""
    if goodput is None or goodput.accruing is None:
        return goodput
    since, ended = goodput.count_time, {"accruing": None, "count_time": max(now, goodput.count_time)}
    if was_killed:
        return goodput.model_copy(update=ended | {"gap": Gap(start_time=since, end_time=now)})
    part: Part = "Saves" if goodput.accruing == "Kept" else goodput.accruing
    return goodput.with_more(part, max((now - since).total_seconds(), 0)).model_copy(update=ended)
