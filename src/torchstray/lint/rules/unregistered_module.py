"""A layer in a list, dict, closure, wrapper or helper object."""

import ast
from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, Fix, quoted
from torchstray.lint.fixes.rewrite import Rewrite, require
from torchstray.lint.fixes.wrapping import wrap_containers
from torchstray.lint.flow.examine import has_state
from torchstray.lint.flow.holding import family
from torchstray.lint.flow.trace import Trace
from torchstray.lint.flow.values import Container, Layer, is_none
from torchstray.lint.holdings import Harm, StaticStray, StrayKind
from torchstray.lint.rules.survey import RuleContext, attempt, blame
from torchstray.report.finding import Severity
from torchstray.rules import Rule


def check(survey: RuleContext) -> Iterator[Diagnostic]:
    for holding in survey.of(StrayKind.LAYER):
        harm = _harm(holding, survey.trace)
        if harm is None:
            continue
        owner = holding.owner or "the model"
        yield blame(
            Rule.UNREGISTERED_MODULE,
            holding,
            harm,
            f"`{holding.name}` keeps {holding.layers[0].name} in {holding.place}, hidden from {owner}",
            detail="A layer that is not a child is not moved, trained, saved, or switched by `eval()`.",
            help=_remedy(holding),
            fix=attempt(_fix, holding),
        )


def _harm(holding: StaticStray, trace: Trace) -> Harm | None:
    layers = [layer for layer in holding.layers if not layer.lent]
    states = {has_state(layer, trace) for layer in layers}
    switched = any("Dropout" in part.name for layer in layers for part in family(layer))
    if (states <= {False} and not switched) or _is_given_on(holding):
        return None
    slot = holding.slot
    site = slot.called_at or next((layer.called_at for layer in layers if layer.called_at), None)
    frozen = all(layer.frozen for layer in layers)
    carried = holding.is_carried or all(layer.moved for layer in layers)
    if (frozen and carried) or not (site or slot.readers) or _is_hidden_on_purpose(holding, site is not None):
        return Harm(Severity.NOTE, site)
    return Harm(Severity.ERROR if site and True in states and not frozen else Severity.WARNING, site)


def _is_given_on(holding: StaticStray) -> bool:
    """Whether the container itself went to code that may register its layers."""
    return any(type(store.value) is Container and store.value.lent for store in holding.slot.stores)


def _is_hidden_on_purpose(holding: StaticStray, called: bool) -> bool:
    """`self.parent = [parent]` is how one refers to a module that is registered somewhere else."""
    value = holding.store.value
    foreign = all(layer.site is None for layer in holding.layers)
    if type(value) is Container and value.exact and len(value.items) == 1 and value.nodes:
        return foreign or not called or holding.layers[0].moved
    return foreign and not called


def _remedy(holding: StaticStray) -> str:
    value, name = holding.store.value, holding.attribute
    if type(value) is not Container or value.kind == "record":
        return f"self.{name}_module = {holding.layers[0].name}(...)  # keep the layer itself in an attribute"
    return (
        f"self.{name} = nn.Module{'Dict' if value.kind == 'dict' else 'List'}({quoted(holding.expression)})"
    )


def _wrap_inner(container: Container, own_nodes: set[ast.AST], rewrite: Rewrite) -> None:
    """All that a ModuleList holds must be modules, so the lists inside it are wrapped too."""
    for index, item in enumerate(container.items):
        if type(item) is Container and item.kind in ("list", "tuple"):
            require(len(container.nodes) == len(container.items) and container.nodes[index] in own_nodes)
            node = container.nodes[index]
            own_nodes.remove(node)
            require(all(change.statement.lineno < node.lineno for change in item.changes))
            rewrite.wrap(node, f"{rewrite.spell('torch.nn.ModuleList')}(", ")")
            _wrap_inner(item, own_nodes, rewrite)
        else:
            require(type(item) is Layer or is_none(item))


def _fix(holding: StaticStray) -> Fix:
    rewrite = Rewrite(holding.store.file)
    for container in wrap_containers(holding, "Module", rewrite):
        _wrap_inner(container, set(ast.walk(holding.class_node)), rewrite)
    require(not any(layer.frozen for layer in holding.layers))
    return rewrite.fix("The fix is unsafe: the layers start to train, and add keys to `state_dict()`.")
