"""Trying edits for each finding in turn, and keeping those that a run proves."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from torchstray.fixing.code import Code
from torchstray.fixing.edits import candidates_for, statements_to_watch
from torchstray.fixing.edits.candidate import Candidate
from torchstray.fixing.edits.fault import Fault
from torchstray.fixing.jobs import Job, Relocate
from torchstray.fixing.proof import ValueCheck, ValueChecker, Version, obstacles, setback
from torchstray.fixing.trials import TrialError, Trials
from torchstray.lint.files.source import UnusableFileError
from torchstray.lint.fixes.apply import apply_fixes
from torchstray.lint.safety.verdict import Unsafe
from torchstray.report.finding import Finding, Location

_MOST_TRIALS = 24
"""For one finding, with those that it hid."""
_NEEDS_FLAG = "so it needs --unsafe-fixes"
_NOT_KEPT = {
    ValueCheck.CHANGED: "it changes the program's values",
    ValueCheck.UNSTEADY: "the program's values differ from run to run, and cannot be compared",
}


@dataclass(frozen=True)
class EditStep:
    """One edit."""

    finding: Finding
    candidate: Candidate
    before: Version
    after: Version


@dataclass(frozen=True)
class Fixed:
    steps: tuple[EditStep, ...]
    """More than one where an edit uncovers another finding. They are proved together."""
    values: ValueCheck


@dataclass(frozen=True)
class Left:
    finding: Finding
    version: Version
    reason: str


@dataclass
class _Attempt:
    """The work on one finding."""

    finding: Finding
    start: Version
    trials: int = 0
    rejection: str | None = None
    """Of the best candidate."""
    withheld: str | None = None
    """Why the best candidate that needs `--unsafe-fixes` does."""

    def reject(self, reason: str) -> None:
        self.rejection = self.rejection or f"no edit was proved. With the likeliest, {reason}"


@dataclass
class EditSearch:
    """Edits change `version` only; writing is up to the caller."""

    job: Job
    trials: Trials
    code: Code
    is_wanted: Callable[[Finding, Code], bool]
    allows_unsafe: bool
    on_progress: Callable[[Finding], None] = lambda _: None
    originals: dict[str, bytes] = field(default_factory=dict)
    """What each file held when it was first edited."""
    fixed: list[Fixed] = field(default_factory=list)
    version: Version = field(init=False)
    _first: Version = field(init=False)
    _values: ValueChecker | None = None
    _reasons: dict[Hashable, str] = field(default_factory=dict)

    def run(self) -> None:
        self.version = self._first = self._version_of(self.code, frozenset())
        while finding := next(
            (each for each in self._wanted() if self._cause(each) not in self._reasons), None
        ):
            self.on_progress(finding)
            cause = self._cause(finding)
            self._reasons[cause] = self._fix(finding) or "it came back after a later edit"

    @property
    def left(self) -> list[Left]:
        return [Left(each, self.version, self._reasons[self._cause(each)]) for each in self._wanted()]

    def relocation_to(self, code: Code) -> Relocate:
        return partial(self.code.counterpart, other=code)

    def _wanted(self) -> list[Finding]:
        return [each for each in self.version.findings if self.is_wanted(each, self.version.code)]

    def _cause(self, finding: Finding) -> Hashable:
        return self.version.cause(finding, self._first)

    def _fix(self, finding: Finding) -> str | None:
        """Why the finding is left, if it is."""
        fault = Fault(finding, self.version.code)
        if fault.blamed is None and fault.use is None:
            return "its line is not in your own code" if finding.file else "it has no line to edit"
        self.version = self._observed(self.version)
        attempt = _Attempt(finding, self.version)
        if chosen := self._best(attempt):
            self.fixed.append(chosen)
            self.version = chosen.steps[-1].after
            return None
        return attempt.withheld or attempt.rejection or "no edit is known for it"

    def _best(self, attempt: _Attempt) -> Fixed | None:
        """The first proved edit that keeps the values, or else the first of all, if it may be unsafe."""
        fallback = None
        for steps in self._proved(attempt, attempt.finding, attempt.start, ()):
            values = self._values.check(attempt.start, steps[-1].after) if self._values else ValueCheck.NONE
            if values not in _NOT_KEPT:
                return Fixed(steps, values)
            fallback = fallback or Fixed(steps, values)
            if values is ValueCheck.UNSTEADY:
                break
        if fallback and not self.allows_unsafe:
            attempt.withheld = f"an edit removes it, but {_NOT_KEPT[fallback.values]}, {_NEEDS_FLAG}"
            return None
        return fallback

    def _proved(
        self, attempt: _Attempt, finding: Finding, version: Version, done: tuple[EditStep, ...]
    ) -> Iterator[tuple[EditStep, ...]]:
        """Each way to remove `finding`. One that needs further edits is tried only if no single edit does."""
        unfinished, is_solved = [], False
        for step in self._steps(attempt, finding, version):
            found = obstacles(attempt.finding, attempt.start, step.after)
            if not found and (reason := setback(attempt.start, step.after)):
                attempt.reject(reason)
            elif not found:
                is_solved = True
                yield (*done, step)
            elif _is_still_there(step, found):
                attempt.reject(setback(version, step.after) or "the finding is still there")
            else:
                attempt.reject(f"another finding appears: {found[0].message}")
                unfinished.append((step, found[0]))
        for step, uncovered in () if is_solved else unfinished:
            if self.is_wanted(uncovered, step.after.code) and attempt.trials < _MOST_TRIALS:
                yield from self._proved(attempt, uncovered, self._observed(step.after), (*done, step))

    def _steps(self, attempt: _Attempt, finding: Finding, version: Version) -> Iterator[EditStep]:
        for candidate in candidates_for(Fault(finding, version.code)):
            if isinstance(candidate.safety, Unsafe) and not self.allows_unsafe:
                withheld = f"its edit is unsafe, {_NEEDS_FLAG}: {candidate.safety.reason}"
                attempt.withheld = attempt.withheld or withheld
            elif attempt.trials < _MOST_TRIALS:
                attempt.trials += 1
                try:
                    yield EditStep(finding, candidate, version, self._edited(version, candidate))
                except (UnusableFileError, TrialError) as error:
                    attempt.reject(str(error))

    def _edited(self, version: Version, candidate: Candidate) -> Version:
        """Its run watches the same statements, so that the next finding seldom needs a run of its own."""
        before = version.code.workspace.content(candidate.path)
        self.originals.setdefault(candidate.path, before)
        content, _ = apply_fixes(before, candidate.path, [candidate.fix])
        code = replace(version.code, edited=version.code.edited | {candidate.path: content})
        watched = (version.code.counterpart(each, code) for each in version.watched)
        return self._version_of(code, frozenset(filter(None, watched)))

    def _observed(self, version: Version) -> Version:
        """`version`, with facts on the statements that bear on its findings."""
        faults = (Fault(each, version.code) for each in version.findings)
        watched = frozenset(each.location for fault in faults for each in statements_to_watch(fault))
        if watched <= version.watched:
            return version
        probed = self._version_of(version.code, watched | version.watched)
        if version is self._first and not self.job.is_dry:
            self._values = ValueChecker(version.trial, probed.trial)
        return self._observed(replace(probed, trial=version.trial))

    def _version_of(self, code: Code, watched: frozenset[Location]) -> Version:
        trial = self.trials.run(self.job.relocated(self.relocation_to(code)), code.edited, watched)
        return Version(replace(code, observations=trial.observations), trial, watched)


def _is_still_there(step: EditStep, found: list[Finding]) -> bool:
    """At the same use. If it has moved on to a later one, the edit has helped."""
    before, after, old = step.before, step.after, step.finding
    return any(
        after.cause(each, before) == before.cause(old, before)
        and (each.message, after.code.counterpart(each.used_at, before.code))
        == (old.message, before.code.counterpart(old.used_at, before.code))
        for each in found
    )
