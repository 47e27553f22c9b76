"""A remembered `self.device` that a move does not update."""

from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, diagnose
from torchstray.lint.flow.trace import SlotScope, SlotWrite, UseKind
from torchstray.lint.harm import GUESSED, HARMLESS, LIKELY, PROVED, Harm, harm_of
from torchstray.lint.rules.bypassed_to import is_only_a_root
from torchstray.lint.rules.context import RuleContext
from torchstray.rules import Rule, remedies
from torchstray.rules.names import MOVES


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for slot, remembered in context.trace.remembered_devices.items():
        instance = slot.instance
        if slot.scope is not SlotScope.ATTRIBUTE or instance is None or slot.name in instance.ignored:
            continue
        built = [store for store in slot.stores if getattr(store.function, "name", "") == "__init__"]
        updaters = {getattr(store.function, "name", "") for store in slot.stores} - {"__init__"}
        harm = harm_of(
            [
                use
                for use in remembered.uses
                if use.kind is UseKind.MIXED and use.value and not use.value.conditional
            ]
        )
        if not (built and harm.site and instance.cls.is_module) or updaters.difference(MOVES):
            continue
        harm = harm.at_most(_limit(built, instance.cls in context.trace.moved_to_cpu))
        if updaters and is_only_a_root(instance.cls, context.trace):
            continue
        owner = (built[0].owner or instance.cls).name
        yield diagnose(
            Rule.STALE_DEVICE,
            harm.severity,
            built[0].site,
            f"`{slot.name}` keeps the device that {owner} was built with, wherever it moves",
            detail=Rule.STALE_DEVICE.explanation
            + (" The move of a parent does not call the override that updates it." if updaters else ""),
            help=remedies.device_property(slot.name),
            path=f"{owner}.{slot.name}",
            used_at=harm.site,
            is_guess=harm.is_guess,
        )


def _limit(built: list[SlotWrite], moves_again: bool) -> Harm:
    """A remembered CPU is wrong after the first move. Any other device is right until a second one."""
    names = {getattr(store.value, "name", None) or getattr(store.value, "value", None) for store in built}
    if names == {"cpu"}:
        return PROVED
    if moves_again:
        return LIKELY
    return GUESSED if any(getattr(store.value, "optional", False) for store in built) else HARMLESS
