"""A finding with its fix. Both are plain data, so that they can come back from a worker process."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torchstray.lint.codebase import Span
from torchstray.lint.files.source import Edit
from torchstray.lint.flow.trace import Site
from torchstray.lint.safety.verdict import Safe, Safety, Unsafe
from torchstray.report.finding import Finding, FixSafety, Location, Severity
from torchstray.rules import Rule
from torchstray.rules.remedies import with_imports


@dataclass(frozen=True)
class Fix:
    """Edits to the file of the finding."""

    edits: tuple[Edit, ...]
    checksum: int
    """Of the text that the edits were made for."""
    safety: Safety
    """A claim counts as unsafe until it is proved."""


@dataclass(frozen=True)
class Diagnostic:
    finding: Finding
    fix: Fix | None = None
    is_guess: bool = False
    """It rests on a caller that cannot be seen."""
    causes: tuple[Span, ...] = ()
    """The fault needs one of these to run."""
    uses: tuple[Span, ...] = ()
    """And one of these, if any is given."""
    is_only_untrained: bool = False
    """Its device does no harm, so all is well if an optimizer gets it by another way."""

    def as_note(self, reason: str) -> "Diagnostic":
        """The same finding, where `reason` shows it to be harmless."""
        detail = f"{self.finding.rule.explanation} {reason}"
        return Diagnostic(replace(self.finding, severity=Severity.NOTE, detail=detail, fix=None))

    def as_warning(self, reason: str) -> "Diagnostic":
        """The same finding, where `reason` shows that it is not certain."""
        detail = f"{self.finding.detail} {reason}"
        return replace(self, finding=replace(self.finding, severity=Severity.WARNING, detail=detail))


def diagnose(
    rule: Rule,
    severity: Severity,
    site: Site,
    message: str,
    *,
    detail: str | None = None,
    help: str,
    path: str | None = None,
    used_at: Site | None = None,
    fix: Fix | None = None,
    is_guess: bool = False,
    other_causes: Iterable[Site] = (),
    uses: Iterable[Site] = (),
) -> Diagnostic:
    place, detail = locate(site), detail or rule.explanation
    if severity is Severity.NOTE:
        fix = None
    finding = Finding(
        rule=rule,
        severity=severity,
        message=message,
        path=path,
        file=place.file,
        line=place.line,
        cell=place.cell,
        used_at=locate(used_at) if used_at and locate(used_at) != place else None,
        detail=detail,
        help=with_imports(help, site.file.tree),
        fix=None if fix is None else FixSafety.UNSAFE,
    )
    return Diagnostic(finding, fix, is_guess, _spans([site, *other_causes]), _spans(uses))


def _spans(sites: Iterable[Site]) -> tuple[Span, ...]:
    return tuple(dict.fromkeys(Span.of(site.file, site.node) for site in sites))


def with_verdict(diagnostic: Diagnostic, fix: Fix, verdict: Safe | Unsafe) -> Diagnostic:
    """`diagnostic` with its finding saying that the fix is safe, or why it is not."""
    finding = diagnostic.finding
    if isinstance(verdict, Safe):
        finding = replace(finding, fix=FixSafety.SAFE)
    else:
        finding = replace(finding, detail=f"{finding.detail} The fix is unsafe: {verdict.reason}.")
    return replace(diagnostic, finding=finding, fix=replace(fix, safety=verdict))


def locate(site: Site) -> Location:
    return site.file.source.locate(site.node.lineno)
