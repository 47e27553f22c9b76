"""A model built on `meta` whose non-persistent buffer no checkpoint can fill."""

from collections import defaultdict
from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, diagnose
from torchstray.lint.flow.hierarchy import descendants
from torchstray.lint.flow.trace import SlotWrite, Step, Trace
from torchstray.lint.flow.values import Data, Layer, MemberKind
from torchstray.lint.rules.context import RuleContext
from torchstray.report.finding import Severity
from torchstray.rules import Rule, remedies

# After any other step, the program may have filled the buffer itself.
_FILL_NOTHING = frozenset(
    {"to_empty", "assign", "load_state_dict", "to", "cpu", "cast", "call", "eval", "train", "parameters"}
)


def check(context: RuleContext) -> Iterator[Diagnostic]:
    histories: defaultdict[Layer, list[Step]] = defaultdict(list)
    for step in context.trace.steps:
        if type(step.subject) is Layer and step.subject.on_meta:
            histories[step.subject].append(step)
    for layer, steps in histories.items():
        verbs = {step.verb for step in steps}
        if verbs <= _FILL_NOTHING and verbs & {"assign", "load_state_dict"}:
            filling = next((step for step in steps if step.verb in ("to_empty", "assign")), None)
            if filling:
                yield from _unfilled(layer, filling, context.trace)


def _is_never_saved(store: SlotWrite) -> bool:
    built_on_meta = type(store.value) is Data and store.value.tensor and not store.value.explicit_device
    return built_on_meta and store.role is MemberKind.BUFFER and not store.persistent


def _unfilled(layer: Layer, step: Step, trace: Trace) -> Iterator[Diagnostic]:
    fate = "keeps uninitialised memory" if step.verb == "to_empty" else "stays on meta"
    for instance in descendants(layer, trace)[1]:
        if "_load_from_state_dict" in instance.cls.members or "_apply" in instance.cls.members:
            continue
        for slot in instance.slots.values():
            store = slot.stores[0] if len(slot.stores) == 1 else None
            if store and slot.readers and _is_never_saved(store):
                yield diagnose(
                    Rule.META_LEFTOVER,
                    Severity.ERROR,
                    step.site,
                    f"the buffer `{slot.name}` of {instance.cls.name} is built on meta, and {fate}",
                    help=remedies.compute_again(f"model.{slot.name}"),
                    path=f"{instance.cls.name}.{slot.name}",
                )
