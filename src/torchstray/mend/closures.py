"""`copy.deepcopy` shares functions, so a copied model's closures would use the original's state."""

import copy
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from torchstray.mend.survey import MovePlan
from torchstray.state.copies import function_with
from torchstray.state.holding import Reference, ReferenceKind
from torchstray.state.references import Node
from torchstray.state.walk import is_state


def is_in_closure(holding: Reference) -> bool:
    return is_state(holding.value) and any(step.slot is ReferenceKind.CELL for step in holding.lineage())


@contextmanager
def closures_copied(module: nn.Module, memo: dict[int, Any]) -> Iterator[None]:
    """Around a deep copy of `module`: each function that closes over its state gets cells of its own."""
    nodes = _holders_of_state(module)
    cells = [
        node.value for node in nodes if type(node.value) is types.CellType and id(node.value) not in memo
    ]
    # The cells are filled last, since one may hold the module itself.
    memo.update({id(cell): types.CellType() for cell in cells})
    for function in (node.value for node in nodes if type(node.value) is types.FunctionType):
        if function.__closure__ and id(function) not in memo:
            closure = (memo.get(id(cell), cell) for cell in function.__closure__)
            memo[id(function)] = function_with(function, closure)
    yield
    for cell in cells:
        memo[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)


def _holders_of_state(module: nn.Module) -> set[Node]:
    survey = MovePlan()
    survey.add(module)
    pending = [*survey.tensors, *survey.modules]
    found = set(pending)
    while pending:
        holders = {place.holder for place in pending.pop().places} - found
        found |= holders
        pending += holders
    return found
