"""A layer with state that is built during a forward pass."""

import ast
from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, diagnose
from torchstray.lint.flow.contents import family
from torchstray.lint.flow.examine import has_state
from torchstray.lint.rules.context import RuleContext
from torchstray.report.finding import Severity
from torchstray.rules import Rule, remedies


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for layer in list(context.trace.late_layers):
        # A layer whose weights the code sets, or that it freezes, is used as a function.
        given = any(part.touched or part.frozen for part in family(layer))
        pretrained = layer.site is not None and "pretrained" in ast.unparse(layer.site.node)
        as_function = (given or pretrained) and (layer.moved or layer.registered)
        if layer.site is None or layer.adopted or as_function or not has_state(layer, context.trace):
            continue
        if any(layer.site.node in ast.walk(function) for function in context.trace.self_trained):
            continue
        if not (layer.registered or layer.called_at):
            continue
        yield diagnose(
            Rule.MODULE_IN_FORWARD,
            Severity.WARNING if layer.registered else Severity.ERROR,
            layer.site,
            f"{layer.name} is built during the forward pass",
            help=remedies.build_in_constructor(layer.site.node),
            used_at=layer.called_at,
        )
