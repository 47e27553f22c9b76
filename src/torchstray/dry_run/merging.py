"""Makes one report of a dry run's launches."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from torchstray.dry_run.journal import Cut, Reached
from torchstray.dry_run.launching import Launch
from torchstray.overlay import Change
from torchstray.report.cells import in_cell
from torchstray.report.dry_run import CutLoop, DryRun, EarlyBranch, FileChange
from torchstray.report.finding import Finding
from torchstray.report.report import Block, Report

_MADE_UP = "Heavy arithmetic was skipped, so the losses and metrics that the job printed mean nothing."
_WEIGHTS = (".safetensors", ".ckpt", ".distcp")


def merged(
    first: Launch,
    second: Launch | None,
    resumed_from: Path | None,
    changes: Sequence[Change],
    caveats: Iterable[str],
) -> Report:
    """`changes` are those of the first launch. The second one, if any, ran on what that wrote."""
    launches = [first, *([second] if second else [])]
    reports = [each.report for each in launches]
    branches = {
        EarlyBranch(in_cell(each.location), each.title): None for one in launches for each in one.forced
    }
    summary = DryRun(
        trained=Reached.TRAINING in first.reached,
        evaluated=any(map(_has_evaluated, launches)),
        saved=Reached.SAVE in first.reached or any(each.path.suffix in _WEIGHTS for each in changes),
        resumed_from=str(resumed_from) if resumed_from else None,
        loops=_cut_loops(first.cuts),
        branches=tuple(branches),
        files=tuple(FileChange(str(each.path), str(each.kind)) for each in changes),
    )
    own = dict.fromkeys(caveat for report in reports for caveat in report.caveats)
    on_resuming = {
        caveat: f"On resuming: {caveat}"
        for caveat in own
        if caveat not in {*first.report.caveats, *reports[-1].faults}
    }
    return replace(
        first.report,
        findings=_one_for_each_cause(finding for report in reports for finding in report.findings),
        caveats=(_MADE_UP, *caveats, *(on_resuming.get(caveat, caveat) for caveat in own)),
        complete=all(report.complete for report in reports),
        not_run=_run_by_neither(reports[0].not_run, reports[-1].not_run),
        dry_run=summary,
    )


def _has_evaluated(launch: Launch) -> bool:
    only_infers = Reached.INFERENCE in launch.reached and Reached.TRAINING not in launch.reached
    return Reached.EVALUATION in launch.reached or only_infers


def _one_for_each_cause(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Each launch has done this for its own."""
    kept: dict[object, Finding] = {}
    for each in sorted(findings, key=lambda finding: -finding.severity.rank):
        kept.setdefault((each.file, each.cell, each.line, each.path or each.rule), each)
    return tuple(kept.values())


def _run_by_neither(first: Sequence[Block], second: Sequence[Block]) -> tuple[Block, ...]:
    def is_in(block: Block, others: Sequence[Block]) -> bool:
        same_file = (each for each in others if replace(each.start, line=0) == replace(block.start, line=0))
        return any(
            each.start.line <= block.start.line and block.end_line <= each.end_line for each in same_file
        )

    blocks = {
        *(each for each in first if is_in(each, second)),
        *(each for each in second if is_in(each, first)),
    }
    return tuple(
        sorted(blocks, key=lambda block: (block.start.file, block.start.cell or 0, block.start.line))
    )


def _cut_loops(cuts: Sequence[Cut]) -> tuple[CutLoop, ...]:
    """One for each loop in the source: its longest execution."""
    longest = {
        (cut.location, cut.title): cut
        for cut in sorted(cuts, key=lambda cut: (cut.total or 0, cut.ran, cut.is_over))
    }
    loops = (CutLoop(in_cell(cut.location), cut.title, cut.ran, cut.total) for cut in longest.values())
    return tuple(
        sorted(loops, key=lambda each: (each.location.file, each.location.cell or 0, each.location.line))
    )
