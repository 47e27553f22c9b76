"""Decides whether a failed launch is tried again with fewer shortcuts, and words what stays unsettled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from torchstray.dry_run.job import SECONDS_FOR_A_WHOLE_LOOP, Plan
from torchstray.dry_run.journal import Cut, Failure, Forced
from torchstray.dry_run.launching import Launch
from torchstray.report.finding import Location
from torchstray.report.sources import Sources
from torchstray.report.wording import first_few

_MOST_NAMED = 3
_NEAR = 15
"""How many lines below a test the code may be that relies on it."""


@dataclass(frozen=True)
class Retry:
    plan: Plan
    change: str
    """Finishes the sentence "Launching again, ..."."""


def next_retry(plan: Plan, attempts: Sequence[Launch], sources: Sources) -> Retry | None:
    """The cheapest step first. Leaving a branch out comes last, since its code then goes unchecked."""
    last = attempts[-1]
    if last.failure is None or not _is_suspect(attempts):
        return None
    if (test := _test_behind(last.failure, last.forced)) and test.location not in plan.unforced:
        return _without(plan, test, sources)
    hasty = [cut for cut in last.cuts if cut.location not in plan.patient_loops]
    if short := [cut for cut in hasty if not cut.is_training and _can_be_whole(cut)]:
        return Retry(_patient(plan, short), f"with every iteration of {_loops(short, sources)}")
    if hasty:
        return Retry(_patient(plan, hasty), f"with more iterations of {_loops(hasty, sources)}")
    if not last.forced:
        return None
    if plan.unforced:
        return Retry(_unforced(plan, last.forced), "without taking any branch early")
    return _without(plan, (_branches_around(last.failure, last.forced) or last.forced)[-1], sources)


def doubt(attempts: Sequence[Launch], sources: Sources) -> str | None:
    """Why the last attempt does not settle whether the real job fails, and how to find out."""
    last = attempts[-1]
    if (failure := last.failure) is None:
        return _doubt_about_branch(attempts, sources)
    opening = f"{described(failure, sources)} may not happen in the real job."
    if last.cuts and _is_suspect(attempts):
        return (
            f"{opening} It may come from cutting {_loops(last.cuts, sources)}. To keep a loop whole, end "
            "its first line with `# torchstray: whole`, or use `torchstray run`."
        )
    if failure.stand_in_read and not _is_about_true_sizes(attempts):
        return (
            f"{opening} It may come from the made-up value that {_place(failure.stand_in_read, sources)} "
            "uses. `torchstray run` computes real values."
        )
    return None


def described(failure: Failure, sources: Sources) -> str:
    kind = failure.summary.partition(":")[0].rpartition(".")[2]
    return f"The {kind} at {_place(failure.location, sources)}" if failure.location else f"The {kind}"


def _is_suspect(attempts: Sequence[Launch]) -> bool:
    failure = attempts[-1].failure
    return failure is not None and failure.may_follow_cut and not _is_about_true_sizes(attempts)


def _is_about_true_sizes(attempts: Sequence[Launch]) -> bool:
    """An error that names the same sizes, however many iterations ran, is not about what a cut left out."""
    first, last = attempts[0], attempts[-1]
    if not (first.failure and last.failure and last.failure.names_sizes) or first is last:
        return False
    ran = {(cut.location, cut.title, cut.ran) for cut in first.cuts if cut.is_over}
    is_changed = ran.isdisjoint((cut.location, cut.title, cut.ran) for cut in last.cuts if cut.is_over)
    return is_changed and first.failure.summary == last.failure.summary


def _doubt_about_branch(attempts: Sequence[Launch], sources: Sources) -> str | None:
    """A branch that raised, and was then left out, may raise in the real job too."""
    for before, after in pairwise(attempts):
        branches = _branches_around(before.failure, before.forced) if before.failure else []
        if before.failure and not set(branches) <= set(after.forced):
            return (
                f"{described(before.failure, sources)} was raised when `{branches[-1].title}` was met before "
                "its time, so that branch was left out. To find out whether the real job raises it, make the "
                "branch come sooner, or keep its loop whole with `# torchstray: whole`."
            )
    return None


def _test_behind(failure: Failure, forced: Sequence[Forced]) -> Forced | None:
    """A forced threshold just above a check of plain numbers. Longer loops would not change them."""
    at = failure.location
    if at is None or not failure.checks_numbers:
        return None
    thresholds = [each for each in forced if each.location.file == at.file and {*"<>"} & {*each.title}]
    near = [each for each in thresholds if 0 <= at.line - each.location.line <= _NEAR]
    return max(near, key=lambda each: each.location.line, default=None)


def _without(plan: Plan, test: Forced, sources: Sources) -> Retry:
    return Retry(_unforced(plan, [test]), f"without forcing the test at {_place(test.location, sources)}")


def _branches_around(failure: Failure, forced: Sequence[Forced]) -> list[Forced]:
    return [
        each
        for each in forced
        if any(
            at.file == each.location.file and each.location.line <= at.line <= each.end_line
            for at in failure.stack
        )
    ]


def _can_be_whole(cut: Cut) -> bool:
    return cut.total is not None and cut.total * cut.seconds_each <= SECONDS_FOR_A_WHOLE_LOOP


def _patient(plan: Plan, cuts: Sequence[Cut]) -> Plan:
    return replace(plan, patient_loops=plan.patient_loops | {cut.location for cut in cuts})


def _unforced(plan: Plan, forced: Sequence[Forced]) -> Plan:
    return replace(plan, unforced=plan.unforced | {each.location for each in forced})


def _loops(cuts: Sequence[Cut], sources: Sources) -> str:
    """The latest first, as the likeliest cause."""
    places = list(dict.fromkeys(_place(cut.location, sources) for cut in reversed(cuts)))
    return f"the loop{'s' * (len(places) > 1)} at {first_few(places, _MOST_NAMED)}"


def _place(location: Location, sources: Sources) -> str:
    return sources.place(location.file, location.line, location.cell)
