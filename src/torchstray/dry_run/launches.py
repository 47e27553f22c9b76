"""A whole dry run: the first launch, its retries, and a second launch that resumes."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from torchstray.dry_run import retries
from torchstray.dry_run.job import Job, Plan, UnusableJobError
from torchstray.dry_run.journal import Reached
from torchstray.dry_run.launching import Launch, launch
from torchstray.dry_run.merging import merged
from torchstray.dry_run.ranks import with_other_rank
from torchstray.dry_run.resuming import has_resumed, is_refusal_to_overwrite, place_to_resume_from
from torchstray.overlay import Overlay, OverlayError, scratch_overlay
from torchstray.report.report import Report
from torchstray.report.sources import Sources
from torchstray.report.statuses import UNUSABLE
from torchstray.report.wording import printable

_MOST_ATTEMPTS = 6


@dataclass(frozen=True)
class Result:
    report: Report
    status: int
    """The program's own exit status, or 2 if a shortcut may be what ended it."""


def dry_run(job: Job, overlay: Overlay | None = None) -> Result:
    """Go through the whole job. The program writes to `overlay`, or to one that is then removed."""
    if not job.is_module and overlay is None and not Path(job.target).exists():
        raise UnusableJobError(f"can't open file {job.target!r}: no such file or directory")
    with ExitStack() as stack:
        try:
            overlay = overlay or stack.enter_context(scratch_overlay())
        except OverlayError as error:
            raise UnusableJobError(str(error)) from None
        if overlay.warning:
            _say(overlay.warning)
        return _DryRun(job, overlay).result()


class _DryRun:
    def __init__(self, job: Job, overlay: Overlay) -> None:
        self._job, self._overlay = job, overlay
        self._sources = Sources()
        self._plan = Plan()

    def result(self) -> Result:
        start_afresh = self._overlay.snapshot()
        first = self._settled_launch()
        changes = self._overlay.changes()
        place = None if first.status else place_to_resume_from(self._overlay.searches(), first.reached)
        other = self._other_rank(first, start_afresh if place else None)
        second = self._resumed(first, place) if place else None
        resumed_from = place if second and has_resumed(second, changes) else None
        report = merged(first, second, resumed_from, changes, self._overlay.caveats())
        if Reached.OTHER_RANKS in first.reached:
            report = with_other_rank(report, other.report if other else None, other.reached if other else ())
        return Result(report, first.status or (second.status if second else 0))

    def _other_rank(self, first: Launch, start_afresh: Callable[[], None] | None) -> Launch | None:
        """Rank 0 cannot show a fault such as a forgotten `set_device`: its GPU is the default one.

        Rank 1 sees the files of rank 0, unless it would resume from them: its own shards are not there.
        """
        is_chosen = self._job.gpus == 1 or "RANK" in os.environ
        if first.status or is_chosen or Reached.OTHER_RANKS not in first.reached:
            return None
        _say("Launching again as rank 1, up to its first step.")
        restore = self._overlay.snapshot()
        if start_afresh:
            start_afresh()
        other = launch(self._job, replace(self._plan, rank=1), self._overlay)
        restore()
        return other

    def _resumed(self, first: Launch, place: Path) -> Launch | None:
        name = self._sources.name(str(place))
        _say(f"The job looked for {name} and later wrote there. Launching again, to resume.")
        self._plan = replace(
            self._plan, resumed_loops=frozenset(each.location for each in first.cuts if each.is_training)
        )
        second = self._settled_launch()
        if is_refusal_to_overwrite(second):
            _say("The job refuses to run over its own output, so it does not resume.")
            return None
        return second

    def _settled_launch(self) -> Launch:
        """Launch until the program ends well, or fails in a way that no shortcut explains."""
        restore = self._overlay.snapshot()
        attempts = [launch(self._job, self._plan, self._overlay)]
        while (last := attempts[-1]).failure and (retry := self._retry_after(attempts)):
            error = retries.described(last.failure, self._sources)
            _say(f"{error} may come from a shortcut. Launching again, {retry.change}.")
            restore()
            self._plan = retry.plan
            attempts.append(launch(self._job, self._plan, self._overlay))
        errors = tuple(finding for attempt in attempts[:-1] for finding in attempt.report.errors)
        last = replace(last, report=replace(last.report, findings=(*last.report.findings, *errors)))
        if (doubt := self._overlay_limit(last) or retries.doubt(attempts, self._sources)) is None:
            return last
        report = replace(last.report, caveats=(*last.report.caveats, doubt), complete=False)
        return replace(last, report=report, status=UNUSABLE)

    def _retry_after(self, attempts: list[Launch]) -> retries.Retry | None:
        if len(attempts) == _MOST_ATTEMPTS or self._overlay_limit(attempts[-1]):
            return None
        return retries.next_retry(self._plan, attempts, self._sources)

    def _overlay_limit(self, attempt: Launch) -> str | None:
        return self._overlay.limit_behind(attempt.failure.summary) if attempt.failure else None


def _say(sentence: str) -> None:
    print(f"torchstray: {printable(sentence)}", file=sys.stderr, flush=True)
