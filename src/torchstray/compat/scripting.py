"""The state of a ScriptModule, which lives in C++, and containers that TorchScript does not know."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import jit, nn
from torch.jit import _recursive

from torchstray.compat.modules import own_children
from torchstray.compat.patching import Patch, patched


def is_scripted(value: object) -> bool:
    return issubclass(type(value), jit.ScriptModule)


def class_behind(value: object) -> type:
    """Its type, or for a ScriptModule the class that was compiled. One from a file has only `nn.Module`."""
    if not is_scripted(value):
        return type(value)
    return getattr(vars(value).get("_concrete_type"), "py_class", None) or nn.Module


def script_attributes(module: Any) -> dict[str, Any]:
    """The plain attributes that can hold tensors. A container among them is a new copy each time."""
    concrete_type, compiled = vars(module).get("_concrete_type"), vars(module).get("_c")
    if concrete_type is None or compiled is None:
        return {}
    return {
        name: compiled.getattr(name)
        for name, (kind, is_parameter) in concrete_type.get_attributes().items()
        if "Tensor" in str(kind) and not is_parameter and name not in module._buffers
    }


def set_script_attribute(module: Any, name: str, value: object) -> None:
    """Also sets a parameter or a buffer."""
    module._c.setattr(name, value)


def substitute_in_next_script(substitute: Callable[[nn.Module], nn.Module]) -> None:
    """Let the running `torch.jit.script` compile `substitute(child)` in place of each child at any depth.

    torch's own `__prepare_scriptable__` would leave the substitutes in the user's model.
    """
    create: Callable[..., Any] = _recursive.create_script_module
    if getattr(create, "substitute", None) is substitute:
        return
    once = ExitStack()

    def create_with_substitutes(root: nn.Module, *args: Any, **kwargs: Any) -> Any:
        once.close()
        with ExitStack() as undo:
            for table in [own_children(each) for each in root.modules() if not is_scripted(each)]:
                children: Any = table
                for name, child in list(table.items()):
                    undo.callback(children.__setitem__, name, child)
                    children[name] = None if child is None else substitute(child)
            return create(root, *args, **kwargs)

    vars(create_with_substitutes)["substitute"] = substitute
    reason = "TorchScript can index and iterate only over torch's own containers."
    once.enter_context(patched([Patch(_recursive, "create_script_module", create_with_substitutes, reason)]))
