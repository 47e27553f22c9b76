"""A model as a tree, with its findings hung where they belong."""

from collections import Counter
from collections.abc import Hashable, Sequence

from torch import Tensor

from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.strays import kind_of, unregistered_dropout
from torchstray.compat.storage import disable_torch_function
from torchstray.report.finding import Finding
from torchstray.report.report import Branch
from torchstray.state.reference import Reference, ReferenceKind, subject_of

_MOST_ITEMS = 8
"""Of one container."""


def model_tree(index: ModelIndex, findings: Sequence[Finding]) -> Branch:
    marks = _marks(index, findings) if findings else {}
    shown = dict.fromkeys([*(reference for reference in index.modules if reference.registered), *marks])
    root = index.modules[0]
    below: dict[Reference, list[Reference]] = {reference: [] for reference in shown}
    above = {reference: _shown_above(reference, below) for reference in shown if reference is not root}
    for reference, parent in above.items():
        below[parent].append(reference)
    order = [root]
    for reference in order:
        order += below[reference]
    branches: dict[Reference, Branch] = {}
    for reference in reversed(order):
        children = tuple(branches[child] for child in below[reference])
        name = reference.path_from(above.get(reference))
        branches[reference] = Branch(name, _kind(reference.value), marks.get(reference, ()), children)
    return branches[root]


def _shown_above(reference: Reference, shown: dict[Reference, list[Reference]]) -> Reference:
    return next(step for step in reference.lineage() if step is not reference and step in shown)


def _marks(index: ModelIndex, findings: Sequence[Finding]) -> dict[Reference, tuple[Finding, ...]]:
    """A finding stands for the same attribute in every instance of its class, so each of them is marked."""
    marks: dict[Reference, tuple[Finding, ...]] = {}
    by_kind: dict[Hashable, list[Finding]] = {}
    strays = _strays(index)
    places = (
        *index.registered,
        *(reference for reference in index.modules if reference.registered),
        *strays,
    )
    for finding in findings:
        reference = next((each for each in places if each.is_at(finding.path or "")), index.modules[0])
        if reference.registered:
            marks[reference] = (*marks.get(reference, ()), finding)
        else:
            by_kind.setdefault(strays[reference], []).append(finding)
    shown: Counter[Reference | None] = Counter()
    for reference, kind in strays.items():
        shown[reference.parent] += kind in by_kind
        if kind in by_kind and (
            reference.slot is not ReferenceKind.ITEM or shown[reference.parent] <= _MOST_ITEMS
        ):
            marks[reference] = tuple(by_kind[kind])
    return marks


def _strays(index: ModelIndex) -> dict[Reference, Hashable]:
    leaves = [reference for reference in index.tensors if not reference.registered]
    return {subject: kind_of(subject) for subject in map(subject_of, [*leaves, *unregistered_dropout(index)])}


def _kind(value: object) -> str:
    with disable_torch_function():
        shape = (
            f"({', '.join(map(str, value.shape))})"
            if isinstance(value, Tensor) and not value.is_nested
            else ""
        )
    return f"{type(value).__name__}{shape}"
