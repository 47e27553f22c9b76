"""A remembered `self.device` that a move does not update."""

from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, diagnose
from torchstray.lint.flow.trace import SlotScope, UseKind
from torchstray.lint.rules.bypassed_to import is_only_a_root
from torchstray.lint.rules.context import RuleContext
from torchstray.report.finding import Severity
from torchstray.rules import Rule, remedies
from torchstray.rules.names import MOVES


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for slot, remembered in context.trace.remembered_devices.items():
        instance = slot.instance
        if slot.scope is not SlotScope.ATTRIBUTE or instance is None or slot.name in instance.ignored:
            continue
        built = [store for store in slot.stores if getattr(store.function, "name", "") == "__init__"]
        updaters = {getattr(store.function, "name", "") for store in slot.stores} - {"__init__"}
        mixes = [
            use
            for use in remembered.uses
            if use.kind is UseKind.MIXED and use.value and not use.value.conditional
        ]
        if not (built and mixes and instance.cls.is_module) or updaters.difference(MOVES):
            continue
        if updaters and is_only_a_root(instance.cls, context.trace):
            continue
        owner = (built[0].owner or instance.cls).name
        yield diagnose(
            Rule.STALE_DEVICE,
            Severity.WARNING,
            built[0].site,
            f"`{slot.name}` keeps the device that {owner} was built with, wherever it moves",
            detail=Rule.STALE_DEVICE.explanation
            + (" The move of a parent does not call the override that updates it." if updaters else ""),
            help=remedies.device_property(slot.name),
            path=f"{owner}.{slot.name}",
            used_at=mixes[0].site,
        )
