"""A model as a tree, with its findings hung where they belong."""

from collections import Counter
from collections.abc import Hashable, Sequence

from torch import Tensor

from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.strays import kind_of, subject_of, unregistered_dropout
from torchstray.compat.storage import disable_torch_function
from torchstray.report.finding import Finding
from torchstray.report.report import Branch
from torchstray.state.holding import Reference, ReferenceKind

_MOST_ITEMS = 8
"""Of one container."""


def picture(inventory: ModelIndex, findings: Sequence[Finding]) -> Branch:
    marks = _marks(inventory, findings) if findings else {}
    shown = dict.fromkeys([*(holding for holding in inventory.modules if holding.registered), *marks])
    root = inventory.modules[0]
    below: dict[Reference, list[Reference]] = {holding: [] for holding in shown}
    above = {holding: _shown_above(holding, below) for holding in shown if holding is not root}
    for holding, parent in above.items():
        below[parent].append(holding)
    order = [root]
    for holding in order:
        order += below[holding]
    branches: dict[Reference, Branch] = {}
    for holding in reversed(order):
        children = tuple(branches[child] for child in below[holding])
        name = holding.path_from(above.get(holding))
        branches[holding] = Branch(name, _kind(holding.value), marks.get(holding, ()), children)
    return branches[root]


def _shown_above(holding: Reference, shown: dict[Reference, list[Reference]]) -> Reference:
    return next(step for step in holding.lineage() if step is not holding and step in shown)


def _marks(inventory: ModelIndex, findings: Sequence[Finding]) -> dict[Reference, tuple[Finding, ...]]:
    """A finding stands for the same attribute in every instance of its class, so each of them is marked."""
    marks: dict[Reference, tuple[Finding, ...]] = {}
    by_kind: dict[Hashable, list[Finding]] = {}
    strays = _strays(inventory)
    places = (
        *inventory.registered,
        *(holding for holding in inventory.modules if holding.registered),
        *strays,
    )
    for finding in findings:
        holding = next((each for each in places if each.is_at(finding.path or "")), inventory.modules[0])
        if holding.registered:
            marks[holding] = (*marks.get(holding, ()), finding)
        else:
            by_kind.setdefault(strays[holding], []).append(finding)
    shown: Counter[Reference | None] = Counter()
    for holding, kind in strays.items():
        shown[holding.parent] += kind in by_kind
        if kind in by_kind and (
            holding.slot is not ReferenceKind.ITEM or shown[holding.parent] <= _MOST_ITEMS
        ):
            marks[holding] = tuple(by_kind[kind])
    return marks


def _strays(inventory: ModelIndex) -> dict[Reference, Hashable]:
    leaves = [holding for holding in inventory.tensors if not holding.registered]
    return {
        subject: kind_of(subject) for subject in map(subject_of, [*leaves, *unregistered_dropout(inventory)])
    }


def _kind(value: object) -> str:
    with disable_torch_function():
        shape = (
            f"({', '.join(map(str, value.shape))})"
            if isinstance(value, Tensor) and not value.is_nested
            else ""
        )
    return f"{type(value).__name__}{shape}"
