"""Reads, in the source, which statement makes a variable keep more, and how to change it."""

import ast
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from torchstray.analysis.source import enclosing, spans, tree_of
from torchstray.diagnose.memory.bounds import may_be_bounded, name_in
from torchstray.report.finding import Location

_ADDS = frozenset({"add", "append", "appendleft", "extend", "insert", "push", "put", "setdefault", "update"})


class Certainty(IntEnum):
    ASSIGNS = 0
    FEEDS_ITSELF = 1
    """As in `hidden = cell(x, hidden)`."""
    ADDS = 2


@dataclass(frozen=True)
class KeepingLine:
    location: Location
    target: str
    """As the statement spells it."""
    certainty: Certainty
    remedy: str
    may_be_bounded: bool


def keeping_line(
    name: str, files: Sequence[str], loop: Location | None, *, keeps_graph: bool
) -> KeepingLine | None:
    """For a variable or an attribute called `name`. Of equals, one inside the `loop` is preferred."""
    body = next((node for node in reversed(enclosing(loop)) if isinstance(node, ast.For | ast.While)), None)
    found = [
        (
            certainty,
            bool(loop and body and file == loop.file and spans(body, node.lineno)),
            file,
            node,
            target,
        )
        for file in files
        for node in ast.walk(tree_of(file) or ast.Pass())
        if isinstance(node, ast.stmt)
        for target, certainty in _writes(node)
        if name_in(target) == name
    ]
    found = [each for each in found if each[0] > Certainty.ASSIGNS or each[1]]
    if not found:
        return None
    certainty, _, file, statement, target = max(found, key=lambda each: each[:2])
    location = Location(file, statement.lineno)
    is_bounded = may_be_bounded(name, statement, location, body, files)
    spelling = name if isinstance(target, ast.Call) else ast.unparse(target)
    remedy = _remedy(statement, target, keeps_graph)
    return KeepingLine(location, spelling, certainty, remedy, is_bounded)


def _writes(statement: ast.stmt) -> Iterator[tuple[ast.expr, Certainty]]:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(target, method))) if method in _ADDS:
            yield target, Certainty.ADDS
        case ast.AugAssign(target) | ast.Assign([ast.Subscript(target)]):
            yield target, Certainty.ADDS
        case ast.Assign(targets, value):
            read = {ast.unparse(node) for node in ast.walk(value) if isinstance(node, ast.expr)}
            for target in (each for whole in targets for each in getattr(whole, "elts", [whole])):
                yield target, Certainty.FEEDS_ITSELF if ast.unparse(target) in read else Certainty.ASSIGNS


def _remedy(statement: ast.stmt, target: ast.expr, keeps_graph: bool) -> str:
    changed = copy.deepcopy(statement)
    match changed:
        case ast.Expr(ast.Call(args=[*_, kept]) as call):
            call.args[-1] = _released(kept, "detach", "cpu")
        case ast.Assign([ast.Subscript()], kept):
            changed.value = _released(kept, "detach", "cpu")
        case ast.AugAssign(value=kept):
            changed.value = _released(kept, *(["detach"] if keeps_graph else ["detach", "cpu"]))
        case _ if keeps_graph:
            name = ast.unparse(target)
            return f"{name} = {name}.detach()  # after this line, or after `backward` if that needs the graph"
    if ast.dump(changed) == ast.dump(statement):
        return "# Keep a copy on the CPU, with `.detach().cpu()`, or drop what is no longer needed."
    return ast.unparse(changed)


def _released(value: ast.expr, *methods: str) -> ast.expr:
    """`value.detach().cpu()`. Of a container, only a sole item is known to be the tensor."""
    match value:
        case ast.List([item]):
            return ast.List([_released(item, *methods)])
        case ast.List() | ast.Tuple() | ast.Dict() | ast.ListComp() | ast.DictComp() | ast.GeneratorExp():
            return value
        case ast.Call(ast.Attribute(tensor, "detach"), []):
            value = tensor
    for method in methods:
        value = ast.Call(ast.Attribute(value, method), [], [])
    return value
