"""An override of `to`, `cuda` or `cpu` that skips `super()`, or that a parent's move never calls."""

import ast
import re
from collections.abc import Iterator

from torchstray.lint.classes import Class
from torchstray.lint.diagnostic import Diagnostic, diagnose
from torchstray.lint.fixes.buffers import as_buffer
from torchstray.lint.flow.hierarchy import has_state
from torchstray.lint.flow.trace import Site, Trace
from torchstray.lint.flow.values import Instance, Layer, Value
from torchstray.lint.harm import GUESSED, HARMLESS, LIKELY
from torchstray.lint.rules.context import RuleContext, attempt, blame
from torchstray.lint.strays import StrayKind, later_stores
from torchstray.report.finding import Severity
from torchstray.rules import Rule, remedies, wording
from torchstray.rules.names import MOVES
from torchstray.rules.overrides import source_skips_super

_MOVES_BY_HAND = re.compile(r"\bself\.apply\(|\braise\b|children\(|modules\(|parameters\(")


def check(context: RuleContext) -> Iterator[Diagnostic]:
    yield from _never_called(context)
    for instance in list(context.trace.instances.values()):
        yield from _skips_super(instance, context.trace)


def is_only_a_root(cls: Class, trace: Trace) -> bool:
    """Whether the file builds this class, and never as a part of another module."""
    built = [layer for layer, _ in trace.constructions.get(cls, ())]
    return bool(built) and not any(layer.registered or layer.adopted for layer in built)


def _never_called(context: RuleContext) -> Iterator[Diagnostic]:
    for stray in context.of(StrayKind.CONSTANT, StrayKind.DISTRIBUTION, StrayKind.ALIAS):
        mover, harm = stray.mover, context.harm(stray)
        if mover is None or stray.instance is None or harm.severity is Severity.NOTE:
            continue
        cls = stray.instance.cls
        movers = {store.entry for store in later_stores(stray.slot)}
        if "to" in movers and is_only_a_root(cls, context.trace):
            harm = harm.at_most(HARMLESS)
        elif cls not in context.trace.constructions or is_only_a_root(cls, context.trace):
            harm = harm.at_most(GUESSED if "to" in movers else LIKELY)
        yield blame(
            Rule.BYPASSED_TO,
            stray,
            harm,
            f"only {stray.owner}.{mover.entry}() moves `{stray.name}`, and a parent never calls it",
            fix=attempt(as_buffer, stray) if stray.kind is StrayKind.CONSTANT and stray.is_direct else None,
        )


def _skips_super(instance: Instance, trace: Trace) -> Iterator[Diagnostic]:
    cls = instance.cls
    for name in sorted(cls.own.keys() & MOVES):
        node = cls.own[name].node
        text = cls.file.source.lines_of(node).partition("\n")[2]
        if not source_skips_super(node) or _MOVES_BY_HAND.search(text):
            continue
        named = _attributes_named(node, cls)
        left = [
            slot.name
            for slot in instance.slots.values()
            if name not in slot.readers
            and slot.name not in named
            and any(store.role and _has_state(store.value, trace) for store in slot.stores)
        ]
        if left:
            yield diagnose(
                Rule.BYPASSED_TO,
                Severity.ERROR,
                Site(cls.file, node),
                f"{cls.name}.{name}() skips `super().{name}()`, so `{left[0]}` is never moved",
                detail=wording.SKIPS_SUPER.format(method=name),
                help=remedies.call_super(name),
                path=f"{cls.name}.{name}",
            )


def _attributes_named(method: ast.AST, cls: Class) -> set[str]:
    """By a method and those that it calls. Its reads are not its own if the constructor calls it."""
    named: set[str] = set()
    todo = [method]
    while todo:
        new = {node.attr for node in ast.walk(todo.pop()) if isinstance(node, ast.Attribute)} - named
        named |= new
        todo += [cls.members[name].node for name in new if name in cls.members]
    return named


def _has_state(value: Value, trace: Trace) -> bool:
    return bool(has_state(value, trace) if type(value) is Layer else getattr(value, "tensor", False))
