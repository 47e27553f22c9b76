"""Decides whether a failed launch is tried again with fewer shortcuts, and words what stays unsettled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchstray.dry_run.job import Plan
from torchstray.dry_run.journal import Cut, Failure, Forced
from torchstray.report.finding import Location
from torchstray.report.sources import Sources

SECONDS_FOR_A_WHOLE_LOOP = 60.0
_MOST_NAMED = 3


@dataclass(frozen=True)
class Retry:
    plan: Plan
    change: str
    """Finishes the sentence "Launching again, ..."."""


def next_retry(plan: Plan, cuts: Sequence[Cut], forced: Sequence[Forced], sources: Sources) -> Retry | None:
    """The cheapest step first. Leaving a branch out comes last, since its code then goes unchecked."""
    hasty = [cut for cut in cuts if cut.location not in plan.patient_loops]
    if short := [cut for cut in hasty if not cut.is_training and _can_be_whole(cut)]:
        return Retry(_patient(plan, short), f"with every iteration of {_loops(short, sources)}")
    if hasty:
        return Retry(_patient(plan, hasty), f"with more iterations of {_loops(hasty, sources)}")
    if forced and not plan.unforced:
        places = frozenset(each.location for each in forced)
        return Retry(replace(plan, unforced=places), "without taking any branch early")
    return None


def doubt(failure: Failure, cuts: Sequence[Cut], sources: Sources) -> str | None:
    """Why an exception that no retry removed may still not be the program's fault, and how to find out."""
    opening = f"{described(failure, sources)} may not happen in the real job."
    if failure.may_follow_cut and cuts:
        return (
            f"{opening} It may come from cutting {_loops(cuts, sources)}. To keep a loop whole, end "
            "its first line with `# torchstray: whole`, or use `torchstray run`."
        )
    if failure.stand_in_read:
        return (
            f"{opening} It may come from the made-up value that {_place(failure.stand_in_read, sources)} "
            "reads. `torchstray run` computes real values."
        )
    return None


def doubt_about_branch(failure: Failure, sources: Sources) -> str:
    """For an exception that went away when no branch was taken early."""
    return (
        f"{described(failure, sources)} was raised when a branch was taken before its time, so that "
        "branch was left out. The real job may or may not raise it. To find out, make the branch come "
        "sooner, or keep its loop whole with `# torchstray: whole`."
    )


def described(failure: Failure, sources: Sources) -> str:
    kind = failure.summary.partition(":")[0].rpartition(".")[2]
    return f"The {kind} at {_place(failure.location, sources)}" if failure.location else f"The {kind}"


def _can_be_whole(cut: Cut) -> bool:
    return cut.total is not None and cut.total * cut.seconds_each <= SECONDS_FOR_A_WHOLE_LOOP


def _patient(plan: Plan, cuts: Sequence[Cut]) -> Plan:
    return replace(plan, patient_loops=plan.patient_loops | {cut.location for cut in cuts})


def _loops(cuts: Sequence[Cut], sources: Sources) -> str:
    """The latest first, as the likeliest cause."""
    places = list(dict.fromkeys(_place(cut.location, sources) for cut in reversed(cuts)))
    more = f" and {len(places) - _MOST_NAMED} more" if len(places) > _MOST_NAMED else ""
    return f"the loop{'s' * (len(places) > 1)} at {', '.join(places[:_MOST_NAMED])}{more}"


def _place(location: Location, sources: Sources) -> str:
    return sources.place(location.file, location.line, location.cell)
