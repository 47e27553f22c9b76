"""The methods that a class inherits from `nn.Module`, or from a base whose source is not read."""

from torchstray.lint.flow import calls, layers, slots
from torchstray.lint.flow import torch_names as names
from torchstray.lint.flow.contents import data_in, layers_in, register
from torchstray.lint.flow.frame import Arguments, Frame
from torchstray.lint.flow.mixing import combine
from torchstray.lint.flow.trace import Site, Slot, SlotScope
from torchstray.lint.flow.values import (
    NONE,
    UNKNOWN,
    Container,
    Data,
    Function,
    Instance,
    Layer,
    MemberKind,
    Value,
    is_false,
    name_in,
)

_REGISTRARS = {
    "register_buffer": MemberKind.BUFFER,
    "add_state": MemberKind.BUFFER,  # torchmetrics moves its states in `_apply`.
    "register_parameter": MemberKind.PARAMETER,
    "add_module": MemberKind.CHILD,
    "register_module": MemberKind.CHILD,
}


def call(instance: Instance, name: str, arguments: Arguments, frame: Frame) -> Value:
    if name == "__init__":
        instance.initialised = instance.initialised or frame.site()
        for layer in (layer for value in arguments.values() for layer in layers_in(value)):
            register(layer)
        return NONE
    if name in _REGISTRARS:
        _register(instance, _REGISTRARS[name], arguments, frame)
        return NONE
    if name == "__setattr__":
        slots.write(instance, name_in(arguments.get(0)), arguments.get(1), frame)
        return NONE
    if name in ("parameters", "buffers"):
        site = Site(instance.cls.file, instance.cls.node)
        return layers.call_method(Layer(instance.cls.name, site, registered=True), name, arguments, frame)
    if name in names.RETURN_THE_LAYER or name == "_apply":
        return instance
    if name in ("forward", "_conv_forward") and instance.cls.has_unknown_base:
        return combine([Data(True, True), *data_in(arguments.values(), frame)], frame, arguments.node)
    if name.endswith("_hook"):
        keep_hook(arguments, frame)
    return calls.call_unknown(arguments, frame)


def _register(instance: Instance, role: MemberKind, arguments: Arguments, frame: Frame) -> None:
    given = [
        value for key, value in arguments.named.items() if key in ("tensor", "param", "module", "default")
    ]
    value = given[0] if given else arguments.get(1)
    if type(value) is Container or value is UNKNOWN:
        value = Data(True)
    store = slots.write(instance, name_in(arguments.get(0, "name")), value, frame, role)
    store.persistent = not is_false(arguments.get(2, "persistent"))
    store.name_node = arguments.node.args[0] if arguments.node and arguments.node.args else None


def keep_hook(arguments: Arguments, frame: Frame) -> None:
    """A hook is a closure that a module keeps, and calls with tensors on its device."""
    hook, trace = arguments.get(0, "hook"), frame.run.trace
    if type(hook) is Function and hook.closure and frame.run.before_move and hook.node not in trace.statics:
        name = getattr(hook.node, "name", "<hook>")
        hook.holder = trace.statics[hook.node] = Slot(name, SlotScope.HOOK, stores=[frame.store(hook)])
        trace.hooks.append(hook)
