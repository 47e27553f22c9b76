"""Checking many files, on several cores, and fixing them until nothing is left to fix."""

import gc
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from torchstray.lint.analysis import Analyser, Analysis, without_automatic_collection
from torchstray.lint.codebases import Codebases
from torchstray.lint.diagnostic import Diagnostic, Fix, with_verdict
from torchstray.lint.files.source import UnusableFileError
from torchstray.lint.files.workspace import Workspace
from torchstray.lint.fixes.apply import apply_fixes
from torchstray.lint.project_facts import ProjectFacts
from torchstray.lint.safety.proving import Prover
from torchstray.lint.usage import why_uncertain, why_unused
from torchstray.report.finding import Finding, FixSafety, Severity

_FILES_PER_BATCH = 50
"""Neighbouring files import the same modules, so they go to the same worker."""
_MAX_ROUNDS = 10


@dataclass
class Checker:
    """The state of one command. Fixes change `workspace` only; writing is up to the caller."""

    paths: Sequence[str]
    workspace: Workspace
    jobs: int = 1
    on_progress: Callable[[], None] = lambda: None
    originals: dict[str, bytes] = field(default_factory=dict)
    """What each fixed file held before."""
    fixed: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    _analyses: dict[str, Analysis] = field(default_factory=dict)
    _unfixable: dict[str, str] = field(default_factory=dict)
    _codebases: Codebases = field(init=False)
    _prover: Prover = field(init=False)

    def __post_init__(self) -> None:
        self._read_anew()

    def _read_anew(self) -> None:
        self._codebases = Codebases(self.paths, self.workspace)
        self._prover = Prover(self._codebases)

    def check(self) -> None:
        for analysis in _analyse(self.paths, self.workspace, self.jobs):
            self._analyses[analysis.path] = analysis
            self.on_progress()

    @property
    def unchecked(self) -> dict[str, str]:
        return {path: each.problem for path, each in self._analyses.items() if each.problem}

    @property
    def problems(self) -> dict[str, str]:
        return self.unchecked | self._unfixable

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """In the order of the files, one for each cause, whichever files' analyses came upon it."""
        order = {path: index for index, path in enumerate(self.paths)}
        best: dict[tuple[int, int, int, str, str], Diagnostic] = {}
        facts = ProjectFacts.union(analysis.facts for analysis in self._analyses.values())
        for analysis in self._analyses.values():
            for each in analysis.diagnostics:
                finding = each.finding
                if finding.file in order:
                    place = (order[finding.file], finding.cell or 0, finding.line or 0)
                    key = (*place, finding.rule, finding.path or finding.message)
                    with without_automatic_collection():
                        judged = self._judged(each, finding.file, facts)
                    if key not in best or _weight(judged) > _weight(best[key]):
                        best[key] = judged
        return [best[key] for key in sorted(best)]

    def _judged(self, diagnostic: Diagnostic, path: str, facts: ProjectFacts) -> Diagnostic:
        """What the rest of the project makes of a diagnostic, and of its fix."""
        if diagnostic.finding.severity is Severity.NOTE:
            return diagnostic
        if reason := facts.why_harmless(diagnostic):
            return diagnostic.as_note(reason)
        if facts.shows_its_callers:
            if reason := why_unused(diagnostic, self._codebases):
                return diagnostic.as_note(reason)
            if reason := why_uncertain(diagnostic, self._codebases):
                diagnostic = diagnostic.as_warning(reason)
        if (fix := diagnostic.fix) is None:
            return diagnostic
        return with_verdict(diagnostic, fix, self._prover.settle(fix.safety, path))

    def fix(self, choose: Callable[[], Callable[[Finding], bool]]) -> None:
        """`choose` gives the test of which findings to fix. It is asked anew as lines move."""
        for _ in range(_MAX_ROUNDS):
            wanted = choose()
            fixes: defaultdict[str, list[Fix]] = defaultdict(list)
            for each in self.diagnostics:
                file = each.finding.file
                if each.fix and file and file not in self._unfixable and wanted(each.finding):
                    fixes[file].append(each.fix)
            changed = {path for path in fixes if self._apply(path, fixes[path])}
            if not changed:
                return
            self._check_again(changed)

    def undo(self, path: str) -> None:
        self.workspace.pending[path] = self.originals.pop(path)
        del self.fixed[path]
        self._check_again({path})

    def _check_again(self, changed: set[str]) -> None:
        self._read_anew()
        stale = [path for path, each in self._analyses.items() if changed & (_blamed(each) | {path})]
        self._analyses |= {each.path: each for each in _analyse(stale, self.workspace, self.jobs)}

    def _apply(self, path: str, fixes: list[Fix]) -> bool:
        try:
            before = self.workspace.content(path)
            content, count = apply_fixes(before, path, fixes)
        except UnusableFileError as error:
            self._unfixable[path] = str(error)
            return False
        self.originals.setdefault(path, before)
        self.workspace.pending[path] = content
        self.fixed[path] += count
        return True


def _weight(diagnostic: Diagnostic) -> tuple[int, int]:
    """Of two views of one cause, such as a base class's and its subclass's, the more cautious counts."""
    finding = diagnostic.finding
    return finding.severity.rank, (FixSafety.SAFE, FixSafety.UNSAFE, None).index(finding.fix)


def _blamed(analysis: Analysis) -> set[str | None]:
    findings = [each.finding for each in analysis.diagnostics]
    return {each.file for each in findings} | {each.used_at.file for each in findings if each.used_at}


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _analyse(paths: Sequence[str], workspace: Workspace, jobs: int) -> Iterator[Analysis]:
    workers = min(jobs, len(paths) // _FILES_PER_BATCH)
    if workers < 2:
        with without_automatic_collection():
            yield from map(Analyser(workspace).analyse, paths)
        return
    from concurrent.futures import ProcessPoolExecutor  # Slow to import, and one file has no use for it.

    pool = ProcessPoolExecutor(workers, initializer=_Worker.start, initargs=(workspace,))
    try:
        yield from pool.map(_Worker.analyse, paths, chunksize=_FILES_PER_BATCH)
    finally:
        pool.shutdown(cancel_futures=True)


class _Worker:
    """What a worker process keeps from one batch to the next."""

    _analyser: Analyser

    @classmethod
    def start(cls, workspace: Workspace) -> None:
        gc.disable()
        cls._analyser = Analyser(workspace)

    @classmethod
    def analyse(cls, path: str) -> Analysis:
        return cls._analyser.analyse(path)
