"""A tensor made after the move, on the default device."""

import ast
from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, diagnose
from torchstray.lint.fixes.placing import nearest_tensor, on_model_device
from torchstray.lint.flow.contents import leaves
from torchstray.lint.flow.torch_names import CONVERTERS
from torchstray.lint.flow.trace import Factory, Site, SlotScope, Trace, Use, UseKind
from torchstray.lint.harm import PROVED, harm_of, harm_of_use
from torchstray.lint.rules.context import RuleContext, attempt
from torchstray.lint.strays import StrayKind, later_stores
from torchstray.report.finding import Severity
from torchstray.rules import Rule, remedies
from torchstray.rules.names import FORWARD_PASSES

_INDICES = frozenset({"arange", "randperm"})


def check(context: RuleContext) -> Iterator[Diagnostic]:
    kept = _uses_through_attributes(context)
    reported: set[Site] = set()
    for factory in context.trace.factories.values():
        uses = [use for use in factory.uses if _counts(use, factory, context.trace)]
        uses += [] if factory.empty else kept.get(factory, [])
        if any(use.kind is UseKind.MOVED for use in factory.uses):
            uses = [use for use in uses if harm_of_use(use) is PROVED]
        harm = harm_of(uses)
        if harm.severity is Severity.NOTE or any(use.kind is UseKind.DROPPED for use in factory.uses):
            continue
        reference = nearest_tensor(factory)
        nearest = reference or next((text for text, data in factory.neighbours if not data.distribution), "x")
        fix = attempt(on_model_device, factory, reference, uses)
        if harm.site and (isinstance(harm.site.node, ast.Return) or fix is None):
            if harm.site in reported:
                continue  # One value on the CPU is one finding, however many calls went into it.
            reported.add(harm.site)
        yield diagnose(
            Rule.DEFAULT_DEVICE_TENSOR,
            harm.severity,
            Site(factory.file, factory.node),
            f"`{ast.unparse(factory.node.func)}` makes its tensor on the CPU, wherever the model is",
            help=remedies.with_device(factory.node, f"{nearest}.device"),
            used_at=harm.site,
            is_guess=harm.is_guess,
            uses=harm.uses,
            fix=fix,
        )


def _counts(use: Use, factory: Factory, trace: Trace) -> bool:
    if not (use.value and use.value.dims) or (factory.empty and use.needs_elements):
        return False
    if use.entry in trace.called_by_constructors:
        return False
    if use.kind is UseKind.RETURNED:
        if _has_consumer(use.site, trace):
            return False
        # Tables of a fixed size, and arrays that are converted on their way out, are meant for the CPU.
        is_table = all(_is_literal(each) for each in factory.node.args) and any(
            each.kind is UseKind.WRITTEN for each in factory.uses
        )
        is_converted = factory.name in {*CONVERTERS, "from_numpy"}
        return not (is_table or is_converted) and any(
            data.tensor or data.first_input for _, data in factory.neighbours
        )
    if use.value.conditional and any(keyword.arg == "device" for keyword in factory.node.keywords):
        return False  # Whether it is given a device depends on the same conditions.
    if factory.dims == 0:
        return harm_of_use(use) is PROVED and use.site.file is factory.file
    if use.kind is not UseKind.COMBINED:
        return use.kind is not UseKind.PASSED
    # An unknown layer may well use an index as it is, and move a table that one child makes for the others.
    relayed = any(each.kind is UseKind.RETURNED and _has_consumer(each.site, trace) for each in factory.uses)
    return use.entry in FORWARD_PASSES and factory.name not in _INDICES and not relayed


def _is_literal(node: ast.expr) -> bool:
    return not any(isinstance(each, ast.Name) for each in ast.walk(node))


def _has_consumer(site: Site, trace: Trace) -> bool:
    """Whether a parent shows what becomes of the result that is returned here."""
    return any(
        cls.file is site.file and cls.node.lineno <= site.node.lineno <= (cls.node.end_lineno or 0)
        for cls in trace.consumed
    )


def _uses_through_attributes(context: RuleContext) -> dict[object, list[Use]]:
    """A new tensor that is kept in an attribute does its harm when the attribute is read."""
    found: dict[object, list[Use]] = {}
    for stray in context.of(StrayKind.CACHE, StrayKind.CONSTANT):
        if stray.slot.scope is SlotScope.MEMO:
            continue  # Its memoiser is reported.
        if not stray.is_carried or any(store.guarded for store in later_stores(stray.slot)):
            mixes = [use for use in stray.slot.did(UseKind.MIXED) if use.value and use.value.dims != 0]
            for store in later_stores(stray.slot):
                for leaf in leaves(store.value):
                    for origin in getattr(leaf, "sources", ()) if getattr(leaf, "dims", None) else ():
                        found.setdefault(origin, []).extend(mixes)
    return found
