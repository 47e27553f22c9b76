"""A tensor that needs gradients, or a Parameter in a container."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from torchstray.lint.diagnostic import Diagnostic, Fix, diagnose
from torchstray.lint.fixes.buffers import require_own_name
from torchstray.lint.fixes.rewrite import Rewrite, assignment_of, is_own_attribute, require
from torchstray.lint.fixes.wrapping import wrap_containers, wrap_item
from torchstray.lint.flow.values import Container, Data, Grad, Instance, MemberKind, Value, is_none
from torchstray.lint.harm import GUESSED, HARMLESS, LIKELY, PROVED, Harm
from torchstray.lint.rules.context import RuleContext, attempt, blame
from torchstray.lint.safety.verdict import Unsafe
from torchstray.lint.strays import StaticStray, StrayKind
from torchstray.report.finding import Severity
from torchstray.rules import Rule, wording
from torchstray.rules.names import MOVES

_LISTS_PARAMETERS = re.compile(r"(?:^|_)(?:param(?:eter)?s|alphas)$")
"""A method such as `arch_parameters` hands its tensors to an optimizer of their own."""
STARTS_TO_TRAIN = Unsafe("the tensor starts to train, and adds a key to `state_dict()`")


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for instance in context.trace.instances.values():
        yield from _trainable_buffers(instance)
    for stray in context.of(StrayKind.TRAINABLE):
        if stray.instance is None and context.harm(stray).severity is Severity.NOTE:
            continue
        what = f"keeps a trainable tensor in {stray.place}"
        what = "needs gradients, but is not a Parameter" if stray.is_direct else what
        diagnostic = blame(
            Rule.UNREGISTERED_PARAMETER,
            stray,
            harm_of_untrained(stray, context),
            f"`{stray.name}` {what}",
            fix=attempt(_as_parameter if stray.is_direct else as_parameter_container, stray),
        )
        yield replace(diagnostic, is_only_untrained=context.harm(stray).severity is Severity.NOTE)


def _trainable_buffers(instance: Instance) -> Iterator[Diagnostic]:
    for slot in instance.slots.values():
        for store in slot.stores if slot.readers and len(slot.stores) == 1 else ():
            value = store.value
            is_own = type(value) is Data and value.storage and value.storage.store is store
            if store.role is MemberKind.BUFFER and is_own and getattr(value, "grad", None) is Grad.ASKED:
                yield diagnose(
                    Rule.UNREGISTERED_PARAMETER,
                    Severity.WARNING,
                    store.site,
                    f"`{slot.name}` needs gradients, but is a buffer",
                    detail=wording.TRAINABLE_BUFFER,
                    help=f"self.{slot.name} = nn.Parameter(...)  # or no gradients, for a constant",
                    path=f"{instance.cls.name}.{slot.name}",
                    # Meta-learning keeps such buffers on the device, and updates them by hand.
                    is_guess=getattr(value, "explicit_device", False),
                )


def harm_of_untrained(stray: StaticStray, context: RuleContext) -> Harm:
    """A tensor that is never trained is wrong wherever it is, so any use counts, even one that moves it."""
    slot = stray.slot
    site = next((use.site for use in slot.uses if use.value), None)
    if any(map(_LISTS_PARAMETERS.search, slot.readers)):
        return context.harm(stray).at_most(GUESSED).at(site)
    if any(data.storage and data.storage.optimized for data in stray.tensors):
        return context.harm(stray).at_most(LIKELY).at(site)
    if any(
        not store.before_move for store in slot.stores if store.entry != "_apply" and store.entry not in MOVES
    ):
        return context.harm(stray)  # What each call replaces is a state, and is not meant to train.
    return (PROVED if site else LIKELY if slot.readers else HARMLESS).at(site)


def assigned_values(stray: StaticStray) -> list[ast.expr]:
    """The expressions that must become Parameters, because a Parameter's slot refuses a plain tensor."""
    require_own_name(stray)
    slot, values = stray.slot, []
    for store in {store.statement: store for store in slot.stores}.values():
        if not is_none(store.value) and not getattr(store.value, "role", None):
            require(
                store.before_move
                and type(store.value) is Data
                and store.value.tensor
                and not store.value.mixed
            )
            require(not getattr(store.value, "optional", False))
            values.append(assignment_of(store, slot.name)[1])
    require(
        not any(
            isinstance(node, ast.AugAssign) and is_own_attribute(node.target, slot.name)
            for node in ast.walk(stray.class_node)
        )
    )
    return values


def _as_parameter(stray: StaticStray) -> Fix:
    rewrite = Rewrite(stray.store.file)
    require(all(getattr(store.value, "grad", None) or is_none(store.value) for store in stray.slot.lasting()))
    for value in assigned_values(stray):
        rewrite.wrap(value, f"{rewrite.spell('torch.nn.Parameter')}(", ")")
    return rewrite.fix(STARTS_TO_TRAIN)


def as_parameter_container(stray: StaticStray) -> Fix:
    rewrite = Rewrite(stray.store.file)
    for container in wrap_containers(stray, _family_of(stray.store.value), rewrite):
        _wrap_inner(container, set(ast.walk(stray.class_node)), rewrite)
    return rewrite.fix(STARTS_TO_TRAIN)


def _family_of(value: Value) -> str:
    """A container of nothing but containers is a ModuleDict or ModuleList. A ParameterDict may hold both."""
    items = value.items if type(value) is Container else []
    return "Module" if items and all(type(item) is Container for item in items) else "Parameter"


def _wrap_inner(container: Container, own_nodes: set[ast.AST], rewrite: Rewrite) -> None:
    for item in container.items:
        if type(item) is Container:
            wrap_item(container, item, _family_of(item), own_nodes, rewrite)
            _wrap_inner(item, own_nodes, rewrite)
        else:  # These containers make a Parameter of any tensor, so none may be a constant.
            require(getattr(item, "grad", None) in (Grad.ASKED, Grad.DEMOTED))
