"""Putting a stray into words, and keeping one finding for each cause."""

import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchstray.analysis.source import tree_of
from torchstray.analysis.strays import Stray
from torchstray.compat.storage import disable_torch_function
from torchstray.diagnose.remedies import remedy_for
from torchstray.report.finding import Finding, Location, Severity
from torchstray.rules import Rule
from torchstray.rules.remedies import with_imports
from torchstray.rules.wording import CARRIES, DERIVED, TRAINABLE_BUFFER

NOT_SAVED = "is not registered, so `state_dict()` does not save it"
NOT_SWITCHED = "is not a child, so `eval()` does not switch it off"

_MOVED_INPUT = re.compile(r"(.+) = .*\.to\(.*  # (after this line|first in the loop)")
_MOST_JOINED = 8
_ONE_A_LINE = frozenset({Rule.BYPASSED_TO, Rule.STALE_OPTIMIZER, Rule.MODULE_IN_FORWARD})


def finding_at(location: Location | None, **fields: Any) -> Finding:
    """A finding that blames `location`. Its `detail` is the rule's explanation, unless one is given."""
    fields.setdefault("detail", fields["rule"].explanation)
    if location and "help" in fields:
        fields["help"] = with_imports(fields["help"], tree_of(location.file))
    file, line, cell = (location.file, location.line, location.cell) if location else (None, None, None)
    return Finding(file=file, line=line, cell=cell, **fields)


def finding_for(stray: Stray, severity: Severity, message_tail: str, **evidence: Any) -> Finding:
    """Word a finding: the stray's name, then `message_tail`. `evidence` is `used_at` and `raises`."""
    path = stray.subject.path
    return finding_at(
        stray.origin.location,
        rule=stray.rule,
        severity=severity,
        message=f"`{path}` {message_tail}",
        path=path,
        detail=_detail(stray),
        help=remedy_for(stray),
        **evidence,
    )


def _detail(stray: Stray) -> str:
    detail, derived = stray.rule.explanation, DERIVED.format(source=f"`{stray.derived_from}`")
    with disable_torch_function():
        in_graph = any(tensor.requires_grad for tensor in stray.tensors)
    match stray.rule:
        case Rule.UNREGISTERED_PARAMETER if stray.subject.registered:
            return TRAINABLE_BUFFER
        case Rule.STALE_ALIAS:
            return f"It starts as the same data as `{stray.aliased_path}`. {detail}"
        case Rule.STALE_CACHE if stray.derived_from:
            return derived
        case Rule.STALE_CACHE | Rule.UNREGISTERED_TENSOR if in_graph:
            return f"{CARRIES} This tensor is from an earlier call, and keeps that call's autograd graph."
        case Rule.STALE_CACHE:
            return f"{detail} It needs no gradient, and has no effect on the autograd graph."
        case Rule.UNREGISTERED_DISTRIBUTION if stray.derived_from:
            return f"{detail} {derived}"
        case Rule.UNREGISTERED_DISTRIBUTION if in_graph:
            return f"{detail} Its tensors need gradients, so they should be Parameters."
        case Rule.UNREGISTERED_DISTRIBUTION:
            return f"{detail} Its tensors need no gradient, so they should be buffers."
        case Rule.UNREGISTERED_MODULE if not stray.references:
            return "A layer that is no child is missed by `eval()`, so this one stays random at inference."
    return detail


def format_location(location: Location | None) -> str:
    """A location inside a sentence."""
    return f"{Path(location.file).name}:{location.line}" if location else "an unknown line"


def describe_change(change: str, site: Location | None) -> str:
    """Words for a change and its place, such as "the move at train.py:27"."""
    return f"the {change} at {format_location(site)}" if site else f"the {change}"


def as_code(variable: str, path: str) -> str:
    """`model.layers[0].weight`, for the path `layers.0.weight`."""
    return re.sub(r"\.(\d+)(?=[.\[]|$)", r"[\1]", f"{variable}.{path}".replace(".[", "[")).rstrip(".")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def cause_of(finding: Finding) -> Hashable:
    """What the findings for every item of one list, or every instance of one class, have in common."""
    path = finding.path or ""
    if finding.line is None:
        return finding.rule, _unnumbered(path)
    if finding.rule in _ONE_A_LINE or not path or _MOVED_INPUT.match(finding.help):
        return finding.file, finding.line, finding.rule
    # An input or a module that was never moved is known by its variable, and a stray by its attribute.
    name = re.split(r"[.\[]", path)[0] if finding.rule is Rule.DEVICE_MISMATCH else name_in(path)
    return finding.file, finding.line, name


def name_in(path: str) -> str:
    """The last attribute, without its numbers and keys: `heads` for `blocks.3.heads[1]`."""
    return _unnumbered(path).rpartition(".")[2]


def _unnumbered(path: str) -> str:
    return re.sub(r"\[.*?\]|\{\d+\}|\.?\d+", "", path)


class FindingSet:
    """One finding a cause: the most severe, and of those the first that shows where it did harm."""

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self._findings: dict[Hashable, Finding] = {}
        self.extend(findings)

    def extend(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            cause = cause_of(finding)
            known = self._findings.get(cause, finding)
            self._findings[cause] = _joined(known, finding) or max(known, finding, key=_weight)

    def __len__(self) -> int:
        return len(self._findings)

    def __iter__(self) -> Iterator[Finding]:
        """The worst first, then in the order of the source."""
        return iter(
            sorted(self._findings.values(), key=lambda f: (-f.severity.rank, f.file or "", f.line or 0))
        )


def _joined(known: Finding, new: Finding) -> Finding | None:
    """One finding for the inputs that one line gives, such as `x, y`, whose help moves them all."""
    lines = known.help.splitlines()
    if not (_MOVED_INPUT.match(known.help) and _MOVED_INPUT.match(new.help)) or len(lines) >= _MOST_JOINED:
        return None
    added = [line for line in new.help.splitlines() if line not in lines]
    detail = f"{known.detail} The same goes for `{new.path}`." if added else known.detail
    return replace(known, detail=detail, help="\n".join([*lines, *added]))


def _weight(finding: Finding) -> tuple[int, bool]:
    return finding.severity.rank, finding.used_at is not None
