"""A layer with state that is built during a forward pass."""

import ast
import re
from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, diagnose
from torchstray.lint.flow.contents import family
from torchstray.lint.flow.hierarchy import has_state
from torchstray.lint.flow.trace import Trace
from torchstray.lint.flow.values import Layer
from torchstray.lint.harm import GUESSED, HARMLESS, LIKELY, PROVED, Harm
from torchstray.lint.rules.context import RuleContext
from torchstray.rules import Rule, remedies

_NORM = re.compile(r"(?:Layer|Group|RMS|Instance)Norm")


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
        harm = _harm(layer, context.trace)
        yield diagnose(
            Rule.MODULE_IN_FORWARD,
            harm.severity,
            layer.site,
            f"{layer.name} is built during the forward pass",
            help=remedies.build_in_constructor(layer.site.node),
            used_at=layer.called_at,
            is_guess=harm.is_guess,
        )


def _harm(layer: Layer, trace: Trace) -> Harm:
    if layer.moved and (not has_state(layer, trace, buffers=False) or _NORM.search(layer.name)):
        return HARMLESS  # It is on the device, and has no weights, or only ones that change nothing.
    if not layer.registered:
        return PROVED
    return GUESSED if layer.moved and _replaces_another(layer, trace) else LIKELY


def _replaces_another(layer: Layer, trace: Trace) -> bool:
    """Whether the constructor fills the same attribute, so that this is only a fallback."""
    slots = (slot for instance in trace.instances.values() for slot in instance.slots.values())
    stores = next((slot.stores for slot in slots if any(each.value is layer for each in slot.stores)), [])
    return any(store.before_move and type(store.value) is Layer for store in stores)
