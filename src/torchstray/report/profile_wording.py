"""What the text and the HTML of a profile both say."""

from collections.abc import Iterator
from dataclasses import astuple

from torchstray.report import quantities, wording
from torchstray.report.profile import Change, Cost, Counts, Profile, ProfiledLine, Verdict
from torchstray.report.sources import Sources

COLUMNS = ("uploads", "downloads", "bytes", "waits", "ops", "FLOPs")
COSTS = {
    Verdict.LAUNCH: "launches",
    Verdict.TRANSFER: "copies",
    Verdict.SYNC: "waits",
    Verdict.MEMORY: "memory-bound work",
    Verdict.COMPUTE: "compute-bound work",
}
OVERLAP = "Launches overlap with both kinds of work."

_REASONS = {
    Verdict.LAUNCH: "The device finishes operations faster than Python can launch them, so it sits idle.",
    Verdict.TRANSFER: "Copying data between the host and the device takes longer than the work on it.",
    Verdict.SYNC: "Python keeps stopping to read values from the device, which has nothing to do meanwhile.",
    Verdict.MEMORY: "The device is busy, and mostly with reading and writing its own memory.",
    Verdict.COMPUTE: "The device is busy, and mostly with arithmetic.",
}
_MOST_LINES = 12


def reason(profile: Profile) -> str:
    why = _REASONS[profile.verdict] if profile.verdict else "The steady state does nothing on the device."
    return f"{why} {profile.scope}".rstrip()


def headline(profile: Profile) -> str:
    """What follows the verdict."""
    if profile.verdict is None:
        return f"on {profile.card}"
    step = f"{quantities.duration(profile.seconds)} per {profile.unit}"
    job = (
        f", and {quantities.long_duration(profile.job_seconds)} for the whole job"
        if profile.job_seconds
        else ""
    )
    return f"on {profile.card} (estimated {step}{job})"


def table_title(profile: Profile) -> str:
    if profile.steps > 2:
        return f"Counts per {profile.unit}, averaged over the {profile.steady_steps:,} after the first"
    if profile.steps:
        return f"Counts in the {'second' if profile.steps == 2 else 'only'} {profile.unit}"
    return "Counts in the whole run, which has no optimizer step and no call of a model"


def cells(counts: Counts) -> list[str]:
    """In the order of `COLUMNS`. A zero is a dash, so that the rest stand out."""
    number = quantities.number
    formats = (number, number, quantities.size, number, number, quantities.large)
    return [show(value) if value else "-" for show, value in zip(formats, astuple(counts), strict=True)]


def summary_rows(profile: Profile) -> Iterator[tuple[str, Counts]]:
    """The total of the lines, and then what is outside the steady state."""
    noun = profile.unit.split()[0]
    yield f"one {noun}", profile.step.counts
    if profile.before != Counts():
        yield f"set-up + {noun} 1" if profile.steps > 1 else "set-up", profile.before
    if profile.after != Counts():
        yield "at the end", profile.after


def costliest(profile: Profile) -> tuple[list[ProfiledLine], int]:
    """The steady state's costliest lines, in the order of the source, and how many others it has."""
    steady = [line for line in profile.lines if line.step.counts != Counts()]
    kept = {line.location for line in sorted(steady, key=lambda line: -weight(line.step))[:_MOST_LINES]}
    return [line for line in steady if line.location in kept], len(steady) - len(kept)


def weight(cost: Cost) -> float:
    return sum(cost.seconds.values())


def place(line: ProfiledLine | Change, sources: Sources) -> str:
    at = line.location
    return wording.printable(sources.place(at.file, at.line, at.cell)) if at else ""


def code(line: ProfiledLine, sources: Sources) -> str:
    return wording.printable((sources.line(line.location) or "").strip().expandtabs(1))


def saving(change: Change) -> str:
    """Never all of the time, which rounding could suggest."""
    return f"{min(change.saving, 0.99):.0%}"


def small_print(profile: Profile) -> Iterator[str]:
    yield f"Times are estimates, not measurements. {profile.assumptions}"
    yield "Counts are of what eager CUDA would run, with the optimizers' foreach kernels."
