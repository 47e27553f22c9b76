"""A layer in a list, dict, closure, wrapper or helper object."""

import ast
from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, Fix
from torchstray.lint.fixes.rewrite import Rewrite, require
from torchstray.lint.fixes.wrapping import wrap_containers, wrap_item
from torchstray.lint.flow.contents import family
from torchstray.lint.flow.hierarchy import has_state
from torchstray.lint.flow.trace import Trace
from torchstray.lint.flow.values import Container, Instance, Layer, is_none
from torchstray.lint.harm import GUESSED, HARMLESS, LIKELY, PROVED, Harm
from torchstray.lint.rules.context import RuleContext, attempt, blame
from torchstray.lint.safety.verdict import Unsafe
from torchstray.lint.strays import StaticStray, StrayKind
from torchstray.rules import Rule
from torchstray.rules.names import is_stochastic_layer


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for stray in context.of(StrayKind.LAYER):
        harm = _harm(stray, context.trace)
        if harm is None:
            continue
        owner = stray.owner or "the model"
        yield blame(
            Rule.UNREGISTERED_MODULE,
            stray,
            harm,
            f"`{stray.name}` keeps {stray.layers[0].name} in {stray.place}, hidden from {owner}",
            fix=attempt(_fix, stray),
        )


def _harm(stray: StaticStray, trace: Trace) -> Harm | None:
    layers = [layer for layer in stray.layers if not layer.escaped]
    states = {has_state(layer, trace) for layer in layers}
    switched = any(is_stochastic_layer(part.name) for layer in layers for part in family(layer))
    if (states <= {False} and not switched) or _is_given_on(stray):
        return None
    slot = stray.slot
    site = slot.called_at or next((layer.called_at for layer in layers if layer.called_at), None)
    frozen = all(layer.frozen for layer in layers)
    carried = stray.is_carried or all(layer.moved for layer in layers)
    if (frozen and carried) or not (site or slot.readers) or _is_hidden_on_purpose(stray, site is not None):
        return HARMLESS.at(site)
    trains = any(has_state(layer, trace, buffers=False) for layer in layers)
    is_given = all(layer.site is None for layer in layers) or _is_an_argument(stray)
    if (carried and all(map(_is_trained_by_hand, layers))) or (
        (carried or is_given) and not (trains or switched)
    ):
        return GUESSED.at(site)  # Nothing is lost unless the model is moved again.
    if stray.slot.instance is not stray.instance:
        is_managed = carried or True not in states or _helper_has_a_device(stray)
        return (GUESSED if is_managed else LIKELY).at(site)
    if not (switched or True in states or all(layer.site for layer in layers)):
        return GUESSED.at(site)
    return (PROVED if site and True in states and not frozen else LIKELY).at(site)


def _is_an_argument(stray: StaticStray) -> bool:
    """Whether it is `self.parts = parts`, whose layers the caller has built and may move."""
    function, value = stray.store.function, stray.expression
    return bool(
        function and isinstance(value, ast.Name) and value.id in [each.arg for each in function.args.args]
    )


def _helper_has_a_device(stray: StaticStray) -> bool:
    """Whether the object that keeps the layer, such as a pipeline, is told where to put it."""
    helper = stray.store.value
    return type(helper) is Instance and "device" in helper.slots


def _is_trained_by_hand(layer: Layer) -> bool:
    """Whether the code asks for its parameters, or it has an optimizer of its own."""
    return layer.optimized or (
        layer.cls is not None and "optim" in layer.cls.file.source.lines_of(layer.cls.node)
    )


def _is_given_on(stray: StaticStray) -> bool:
    """Whether the container itself went to code that may register its layers."""
    return any(type(store.value) is Container and store.value.escaped for store in stray.slot.stores)


def _is_hidden_on_purpose(stray: StaticStray, called: bool) -> bool:
    """`self.parent = [parent]` is how one refers to a module that is registered somewhere else."""
    value = stray.store.value
    foreign = all(layer.site is None for layer in stray.layers)
    if type(value) is Container and value.exact and len(value.items) == 1 and value.nodes:
        return foreign or not called or stray.layers[0].moved
    return foreign and not called


def _wrap_inner(container: Container, own_nodes: set[ast.AST], rewrite: Rewrite) -> None:
    """All that a ModuleList holds must be modules, so the lists and dicts inside it are wrapped too."""
    for item in container.items:
        if type(item) is Container:
            wrap_item(container, item, "Module", own_nodes, rewrite)
            _wrap_inner(item, own_nodes, rewrite)
        else:
            require(type(item) is Layer or is_none(item))


def _fix(stray: StaticStray) -> Fix:
    rewrite = Rewrite(stray.store.file)
    for container in wrap_containers(stray, "Module", rewrite):
        _wrap_inner(container, set(ast.walk(stray.class_node)), rewrite)
    require(not any(layer.frozen for layer in stray.layers))
    return rewrite.fix(Unsafe("the layers start to train, and add keys to `state_dict()`"))
