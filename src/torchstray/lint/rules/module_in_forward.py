"""A layer with state that is built during a forward pass."""

import ast
import re
from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, diagnose
from torchstray.lint.flow.contents import family
from torchstray.lint.flow.hierarchy import descendants, has_state
from torchstray.lint.flow.trace import Trace
from torchstray.lint.flow.values import Data, Device, Layer, MemberKind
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
    is_placed = layer.moved or _is_built_on_a_device(layer, trace)
    has_weights = has_state(layer, trace, buffers=False)
    if is_placed and (not has_weights or _NORM.search(layer.name)):
        return HARMLESS  # It is on the device, and has no weights, or only ones that change nothing.
    if not has_weights and _may_hold_what_it_is_given(layer, trace):
        return GUESSED
    if not layer.registered:
        return PROVED
    return GUESSED if layer.moved and _replaces_another(layer, trace) else LIKELY


def _may_hold_what_it_is_given(layer: Layer, trace: Trace) -> bool:
    """Whether a buffer is not always made by the layer itself, so that it may be on the device already."""
    instances = descendants(layer, trace)[1]
    stores = (store for each in instances for slot in each.slots.values() for store in slot.stores)
    return any(
        store.branch or not getattr(store.value, "made_on_cpu", False)
        for store in stores
        if store.role is MemberKind.BUFFER
    )


def _is_built_on_a_device(layer: Layer, trace: Trace) -> bool:
    """Whether its constructor is given a device other than the CPU, and puts all of its state on one."""
    built = trace.constructions.get(layer.cls, []) if layer.cls else []
    given = (value for each, arguments in built if each is layer for value in arguments.values())
    if not any(type(value) is Device and value.name != "cpu" for value in given):
        return False
    layers, instances = descendants(layer, trace)
    stores = (store for each in instances for slot in each.slots.values() for store in slot.stores)
    tensors = [store.value for store in stores if store.role and type(store.value) is Data]
    return all(data.explicit_device for data in tensors) and not any(each.stateful for each in layers)


def _replaces_another(layer: Layer, trace: Trace) -> bool:
    """Whether the constructor fills the same attribute, so that this is only a fallback."""
    slots = (slot for instance in trace.instances.values() for slot in instance.slots.values())
    stores = next((slot.stores for slot in slots if any(each.value is layer for each in slot.stores)), [])
    return any(store.before_move and type(store.value) is Layer for store in stores)
