"""What one command found, and what it did to find it."""

from dataclasses import dataclass, field

from torchstray.report.choices import choose
from torchstray.report.dry_run import DryRun
from torchstray.report.finding import Finding, Location, Severity
from torchstray.report.memory import DeviceMemory
from torchstray.report.profile import Profile
from torchstray.report.sources import Sources

FAULT_PREFIX = "A fault in torchstray"
"""How a caveat begins that tells of a fault of our own."""


class StrayError(AssertionError):
    """A report has findings at or above the severity that the caller tolerates.

    >>> model = nn.Module()
    >>> model.heads = [nn.Linear(2, 2)]
    >>> torchstray.audit(model).raise_for_errors()
    Traceback (most recent call last):
    torchstray.report.report.StrayError: error[unregistered-module]: ...
    """


@dataclass(frozen=True)
class Branch:
    """A module or a stray in the picture of a model."""

    name: str
    """Its own part of the path: `encoder`, `heads[1]`. The root's is empty."""
    kind: str
    """What it is: `Linear`, `Tensor(6, 6)`."""
    findings: tuple[Finding, ...] = ()
    children: tuple["Branch", ...] = ()


@dataclass(frozen=True)
class Block:
    """Some lines of the user's code, such as a function or one branch of an `if`."""

    start: Location
    end_line: int
    title: str = field(default="", compare=False)
    """What opens it: `def validate`, `if step % 100 == 0`."""


@dataclass(frozen=True)
class Report:
    """The findings of one command, and what it did to find them. `print` shows it as text.

    >>> report = torchstray.audit(nn.Linear(2, 2))
    >>> report.ok, report.findings
    (True, ())
    """

    findings: tuple[Finding, ...] = ()
    summary: str = ""
    """What ran, such as "Ran 5 optimizer steps and 60 operations on simulated cuda:0."."""
    caveats: tuple[str, ...] = ()
    """What did not run, was skipped, or ran differently than on the real device."""
    tree: Branch | None = field(default=None, repr=False)
    """The whole model. Formats fold its healthy branches, and mark only what is still in `findings`."""
    profile: Profile | None = field(default=None, repr=False)
    complete: bool = True
    """Whether the program reached its end, and nothing of torchstray's own failed."""
    not_run: tuple[Block, ...] = field(default=(), repr=False)
    """The user's code that touches tensors, models or devices, and never ran."""
    memory: tuple[DeviceMemory, ...] = field(default=(), repr=False)
    """Of each GPU whose memory was tracked."""
    dry_run: DryRun | None = field(default=None, repr=False)
    """What a dry run reached, and its shortcuts."""

    def __post_init__(self) -> None:
        if self.faults:
            object.__setattr__(self, "complete", False)

    @property
    def faults(self) -> tuple[str, ...]:
        """The caveats that tell of a fault in torchstray itself. With one, findings may be missing."""
        return tuple(caveat for caveat in self.caveats if caveat.startswith(FAULT_PREFIX))

    @property
    def errors(self) -> tuple[Finding, ...]:
        return self.at_least(Severity.ERROR)

    @property
    def ok(self) -> bool:
        return not self.errors and not self.faults

    def at_least(self, severity: Severity | str) -> tuple[Finding, ...]:
        """The findings that are as bad as `severity`, or worse."""
        rank = choose(severity, Severity, "severity").rank
        return tuple(finding for finding in self.findings if finding.severity.rank >= rank)

    def raise_for_errors(self, fail_on: Severity | str = "error") -> None:
        """Raise `StrayError`, with the report as its text, if a finding is at or above `fail_on`.

        It is raised too if a fault in torchstray kept it from checking everything.
        """
        __tracebackhide__ = True  # pytest then shows the caller's line, not this one.
        if self.at_least(choose(fail_on, Severity, "fail_on")) or self.faults:
            raise StrayError(str(self))

    # The formats import this module, so each is imported here only when it is called for.

    def __str__(self) -> str:
        from torchstray.report import text

        return text.render(self).rstrip("\n")

    def _repr_html_(self) -> str:
        from torchstray.report import html_format

        return html_format.fragment(self, Sources())
