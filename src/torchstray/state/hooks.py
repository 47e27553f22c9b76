"""The constants that a module's hooks hold, such as a mask in a closure.

A hook often refers to much that is no part of the model: a trainer, another model, a list of results. So
only a plain tensor counts, which the hook's code names directly.
"""

import functools
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from torchstray.compat.registration import hook_tables
from torchstray.compat.storage import disable_torch_function
from torchstray.state.reference import Reference, ReferenceKind
from torchstray.state.walk import Walk, is_state

_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_TO_THE_HOST = frozenset({"cpu", "numpy"})


@dataclass(frozen=True)
class HookConstant:
    reference: Reference
    """Its root is the table of hooks."""
    code: types.CodeType
    """Of the hook that uses it."""

    @property
    def name(self) -> str:
        """As the hook's code spells it."""
        reference, code = self.reference, self.code
        if reference.slot is ReferenceKind.CELL:
            return code.co_freevars[int(reference.key)]
        if reference.slot is ReferenceKind.ATTRIBUTE:
            return f"self.{reference.key}"
        if isinstance(reference.key, str) or reference.parent is None:
            return str(reference.key)
        names, holder = code.co_varnames[: code.co_argcount], reference.parent
        position = reference.key - len(holder.value) if holder.key == "__defaults__" else reference.key
        return names[position] if -len(names) <= position < len(names) else "argument"


def hook_constants(module: nn.Module) -> Iterator[HookConstant]:
    """Of the hooks on the module and on its own parameters.

    A hook that brings something to the CPU is left out, since its tensors may be there to meet that.
    """
    for table in hook_tables(module):
        for reference in Walk(table, _is_part_of_a_hook):
            code = _code_above(reference) if _is_constant(reference.value) else None
            if code is None or not _TO_THE_HOST.isdisjoint(code.co_names):
                continue
            if reference.slot is not ReferenceKind.ATTRIBUTE or reference.key in code.co_names:
                yield HookConstant(reference, code)


def _is_constant(value: Any) -> bool:
    """A scalar works on the CPU."""
    with disable_torch_function():
        return type(value) is Tensor and not value.requires_grad and value.dim() > 0


def _is_part_of_a_hook(reference: Reference) -> bool:
    holder, kind = reference.parent, type(reference.value)
    if holder is None or is_state(reference.value):
        return False
    if holder.parent is None or issubclass(kind, _FUNCTIONS):
        return True
    if issubclass(kind, tuple | dict):  # Default arguments, or those of a partial.
        return reference.slot is ReferenceKind.MEMBER
    return issubclass(type(holder.value), _FUNCTIONS) and kind.__module__ not in ("builtins", "collections")


def _code_above(reference: Reference) -> types.CodeType | None:
    for step in reference.lineage():
        function = step.value
        if step.parent is not None and step.parent.parent is None and not isinstance(function, _FUNCTIONS):
            function = type(function).__call__
        while isinstance(function, functools.partial | types.MethodType):
            function = function.func if isinstance(function, functools.partial) else function.__func__
        if type(function) is types.FunctionType:
            return function.__code__
    return None
