"""`nn.Parameter(x).to(device)`, `.double()` or `* 0.1`: the result is no longer a Parameter."""

import ast
from collections.abc import Iterator

from torchstray.lint.classes import last_part
from torchstray.lint.diagnostic import Diagnostic, Fix
from torchstray.lint.fixes.rewrite import Rewrite, require
from torchstray.lint.harm import GUESSED
from torchstray.lint.rules.context import RuleContext, attempt, blame
from torchstray.lint.rules.unregistered_parameter import (
    STARTS_TO_TRAIN,
    as_parameter_container,
    assigned_values,
    harm_of_untrained,
)
from torchstray.lint.strays import StaticStray, StrayKind
from torchstray.report.finding import Severity
from torchstray.rules import Rule

_ATOMS = (ast.Call, ast.Name, ast.Attribute, ast.Subscript)


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for stray in context.of(StrayKind.DEMOTED):
        harm = harm_of_untrained(stray, context)
        if all(data.empty for data in stray.tensors):
            harm = harm.at_most(GUESSED)  # It has nothing to train, and only tells the device.
        fix = attempt(_turn_inside_out if stray.is_direct else as_parameter_container, stray)
        yield blame(
            Rule.DEMOTED_PARAMETER,
            stray,
            GUESSED if harm.severity is Severity.NOTE else harm,
            f"`{stray.name}` is computed from a new Parameter, so it is not one itself",
            fix=fix,
        )


def _turn_inside_out(stray: StaticStray) -> Fix:
    rewrite = Rewrite(stray.store.file)
    source = rewrite.source
    for value in assigned_values(stray):
        calls = [node for node in ast.walk(value) if _is_parameter_call(node)]
        require(len(calls) <= 1)
        if not calls or not isinstance(call := calls[0], ast.Call):
            require("requires_grad=False" not in source.lines_of(stray.class_node))
            rewrite.wrap(value, f"{rewrite.spell('torch.nn.Parameter')}(", ")")
            continue
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        require(
            given and (call.args or call.keywords[0].arg == "data") and not isinstance(given[0], ast.Starred)
        )
        data = given[0]
        opening, closing = (
            source.text[source.start(call) : source.start(data)],
            source.text[source.end(data) : source.end(call)],
        )
        require("#" not in opening + closing)
        options = "".join(f", requires_grad={source.segment(each)}" for each in given[1:])
        left, right = ("", "") if isinstance(data, _ATOMS) else ("(", ")")
        rewrite.splice(source.start(value), source.start(value), f"{source.segment(call.func)}(")
        rewrite.splice(source.start(call), source.start(data), left)
        rewrite.splice(source.end(data), source.end(call), right)
        rewrite.splice(source.end(value), source.end(value), f"{options})")
    return rewrite.fix(STARTS_TO_TRAIN)


def _is_parameter_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and last_part(ast.unparse(node.func)) == "Parameter"
