"""What is registered below a layer, and what a program's moves do to it."""

from collections import defaultdict

from torchstray.lint.classes import Class
from torchstray.lint.flow import examine
from torchstray.lint.flow.torch_names import STATEFUL_LAYER
from torchstray.lint.flow.trace import SlotWrite, Step, Trace, exclusive
from torchstray.lint.flow.values import Instance, Layer, MemberKind, is_none


def descendants(layer: Layer, trace: Trace) -> tuple[list[Layer], list[Instance]]:
    """A layer with all that is registered below it, and the insides of those that the project defines."""
    layers: dict[Layer, None] = {}
    instances: dict[Class, Instance] = {}
    todo = [layer]
    while todo:
        current = todo.pop()
        if current not in layers:
            layers[current] = None
            todo += current.parts
            if current.cls and current.cls not in instances:
                instance = instances[current.cls] = examine.instance_of(current.cls, trace)
                todo += [store.value for store in _registrations(instance) if type(store.value) is Layer]
    return list(layers), list(instances.values())


def _registrations(instance: Instance) -> list[SlotWrite]:
    stores = (store for slot in instance.slots.values() for store in slot.stores)
    return [store for store in stores if store.role and not is_none(store.value)]


def has_state(layer: Layer, trace: Trace, buffers: bool = True) -> bool | None:
    """Whether a layer has parameters or, if they count, buffers. None if that cannot be seen."""
    if layer.parts and not layer.cls and not layer.registered:
        parts = (part for part in layer.parts if not part.registered and part is not layer)
        states = {has_state(part, trace, buffers) for part in parts}
        return True if True in states else None if None in states else False
    if layer.stateful is not None:
        return layer.stateful and (buffers or not layer.name.endswith("Loss"))
    layers, instances = descendants(layer, trace)
    stores = [store for instance in instances for store in _registrations(instance)]
    roles = {store.role for store in stores if not getattr(store.value, "optional", False)}
    if MemberKind.PARAMETER in roles or (buffers and MemberKind.BUFFER in roles):
        return True
    bases = (base for instance in instances for base in instance.cls.foreign_bases)
    if any(each.stateful for each in layers) or any(map(_is_stateful_base, bases)):
        return True
    return (
        None if any(each.stateful is None and not each.cls and not each.parts for each in layers) else False
    )


def _is_stateful_base(dotted: str) -> bool:
    return dotted.startswith("torch.") and STATEFUL_LAYER.search(dotted) is not None


def find_second_moves(trace: Trace) -> None:
    """Note the classes that a program moves after a call, or to the CPU, and then calls."""
    histories: defaultdict[Layer, list[Step]] = defaultdict(list)
    for step in trace.steps:
        if type(step.subject) is Layer and step.verb in ("call", "to", "cpu"):
            histories[step.subject].append(step)
    for layer, steps in histories.items():
        for index, move in enumerate(steps):
            if move.verb == "call" or not _is_called(steps[index:], move):
                continue
            earlier = [step for step in steps[:index] if step.verb != "call"]
            if _is_called(steps[:index], move) and move.verb != (earlier[-1].verb if earlier else "cpu"):
                trace.moved_after_call.update(each.cls for each in descendants(layer, trace)[1])
            if move.verb == "cpu":
                trace.moved_to_cpu.update(each.cls for each in descendants(layer, trace)[1])


def _is_called(steps: list[Step], move: Step) -> bool:
    return any(step.verb == "call" and not exclusive(step.branch, move.branch) for step in steps)
