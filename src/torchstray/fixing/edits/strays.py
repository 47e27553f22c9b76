"""Edits that register what a module holds. The linter has the careful ones; these need a run's knowledge."""

import ast
from collections.abc import Iterator
from functools import partial

from torchstray.fixing.code import Statement, is_always
from torchstray.fixing.edits.candidate import Candidate, candidate
from torchstray.fixing.edits.fault import Fault
from torchstray.fixing.facts import ValueKind
from torchstray.lint.fixes.rewrite import Rewrite, is_own_attribute, require
from torchstray.lint.safety.verdict import Unsafe
from torchstray.rules import Rule

_ALSO_CAST = Unsafe("a buffer is also cast, and broadcast by DistributedDataParallel")
_NOW_TRAINED = Unsafe("it changes what is trained and saved")
_CONTAINERS = {Rule.UNREGISTERED_MODULE: "Module", Rule.UNREGISTERED_PARAMETER: "Parameter"}


def register(fault: Fault) -> Iterator[Candidate]:
    """`self.mean = mean` becomes a buffer or a Parameter, and a list of layers a ModuleList."""
    for statement, target, value in _declarations(fault):
        rule, facts = fault.finding.rule, statement.facts(value)
        is_tensor = is_always(facts, ValueKind.TENSOR)
        if rule in _CONTAINERS and is_always(facts, ValueKind.LIST, ValueKind.TUPLE, ValueKind.DICT):
            container = _CONTAINERS[rule] + ("Dict" if is_always(facts, ValueKind.DICT) else "List")
            yield from candidate(statement, partial(_wrap, value, container), _NOW_TRAINED)
        elif is_tensor and rule in (Rule.UNREGISTERED_PARAMETER, Rule.DEMOTED_PARAMETER):
            yield from candidate(statement, partial(_make_parameter, value), _NOW_TRAINED)
        elif is_tensor or (isinstance(value, ast.Constant) and value.value is None):
            yield from candidate(statement, partial(_make_buffer, statement, target, value), _ALSO_CAST)


def _declarations(fault: Fault) -> Iterator[tuple[Statement, ast.Attribute, ast.expr]]:
    """Where the constructor sets the attribute, or else the blamed line, as in `model.mean = mean`."""
    for statement in [*constructor_stores(fault), *filter(None, [fault.blamed])]:
        match statement.node:
            case ast.Assign([ast.Attribute() as target], value) | ast.AnnAssign(
                ast.Attribute() as target, _, ast.expr() as value
            ) if fault.names(target) and statement.is_always(target.value, ValueKind.MODULE):
                yield statement, target, value
                return


def constructor_stores(fault: Fault) -> list[Statement]:
    blamed = fault.blamed
    if blamed is None or blamed.owner is None or fault.name is None:
        return []
    return [
        statement
        for statement in fault.code.statements(blamed.file)
        if statement.owner is blamed.owner and getattr(statement.function, "name", None) == "__init__"
        if any(is_own_attribute(node, fault.name) and _is_store(node) for node in statement.expressions)
    ]


def _is_store(node: ast.expr) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _wrap(value: ast.expr, name: str, rewrite: Rewrite) -> None:
    rewrite.wrap(value, f"{rewrite.spell(f'torch.nn.{name}')}(", ")")


def _make_parameter(value: ast.expr, rewrite: Rewrite) -> None:
    """A Parameter that was converted or scaled is made from the result instead."""
    for node in ast.walk(value):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Parameter"):
            require(node is not value and node.args)
            source, data = rewrite.source, node.args[0]
            inner = source.segment(data) if not isinstance(data, ast.BinOp) else f"({source.segment(data)})"
            before = source.text[source.start(value) : source.start(node)]
            after = source.text[source.end(node) : source.end(value)]
            rewrite.replace(value, f"{source.segment(node.func)}({before}{inner}{after})")
            return
    _wrap(value, "Parameter", rewrite)


def _make_buffer(statement: Statement, target: ast.Attribute, value: ast.expr, rewrite: Rewrite) -> None:
    require(not any(fact.is_trainable for fact in statement.facts(value)))
    call = f'{statement.text(target.value)}.register_buffer("{target.attr}", '
    rewrite.replace(statement.node, f"{call}{statement.text(value)}, persistent=False)")
