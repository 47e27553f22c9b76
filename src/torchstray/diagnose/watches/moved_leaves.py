"""A tensor that needs gradients and is then moved. The copy is no leaf, so its `.grad` stays None."""

import ast
from typing import Any, cast

from torch import Tensor

from torchstray.analysis.scopes import node_at
from torchstray.analysis.source import statement_at
from torchstray.analysis.stack import is_installed, location_of
from torchstray.compat.frames import Site, caller_site, frame_beyond_ours
from torchstray.devices.events import Observer, Transfer
from torchstray.diagnose.findings import FindingSet, finding_at
from torchstray.report.finding import Finding, Location, Severity
from torchstray.rules import Rule, remedies
from torchstray.state.tags import location_at

_MOVE = "torchstray.moved_leaf"
"""In the metadata of the copy's `grad_fn`: the instruction that moved it."""


class MovedLeafWatch(Observer):
    def __init__(self, finding_set: FindingSet) -> None:
        self._finding_set = finding_set

    def on_transfer(self, transfer: Transfer) -> None:
        source, node = transfer.source.tensor, transfer.result.tensor.grad_fn
        if node is not None and source.is_leaf and source.requires_grad:
            _metadata(node)[_MOVE] = caller_site()

    def on_missing_gradient(self, tensor: Tensor) -> None:
        node, reader = tensor.grad_fn, frame_beyond_ours()
        move = node and _metadata(node).get(_MOVE)
        if not (node and move and reader) or is_installed(reader.f_code.co_filename):
            return
        leaf = getattr(node.next_functions[0][0], "variable", None)
        # Before a backward pass, a leaf's would be None too.
        if leaf is not None and leaf.grad is not None:
            self._finding_set.extend(filter(None, [_moved_leaf(move, location_of(reader))]))


def _metadata(node: Any) -> dict[str, Any]:
    """It is a property, which torch's types give as a method."""
    return cast(dict[str, Any], node.metadata)


def _moved_leaf(move: Site, read: Location) -> Finding | None:
    at = location_at(move)
    statement, call = statement_at(at), node_at(*move)
    name = ast.unparse(statement.targets[0]) if isinstance(statement, ast.Assign) else None
    if name and name.startswith("self.") and "Parameter" in ast.unparse(statement or ast.Pass()):
        return None  # That is a demoted parameter.
    remedy = f"{name or 'tensor'}.retain_grad()  # after this line"
    match call:
        # Where the original lives on under another name, it may be what an optimizer trains.
        case ast.Call(ast.Attribute(source)) if statement and (
            isinstance(source, ast.Call) or ast.unparse(source) == name
        ):
            remedy = remedies.edited(statement, call, remedies.then(call, "detach().requires_grad_()"))
    return finding_at(
        at,
        rule=Rule.MOVED_LEAF,
        severity=Severity.ERROR,
        message=f"{f'`{name}`' if name else 'a tensor'} is a moved copy of a leaf, so its `.grad` is None",
        path=name,
        used_at=read,
        help=remedy,
    )
