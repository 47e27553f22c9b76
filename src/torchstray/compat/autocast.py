"""A GPU's autocast, for tensors that are really on the CPU.

Autocast works inside the dispatcher, where it also reaches the operators that make up a composite one. CUDA's
kernels there ignore CPU tensors, and the CPU's have other rules. So CUDA's rules are registered under the key
of a backend that nobody has, which is switched on for one call at a time.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from torchstray.compat.internals import UnsupportedTorchError
from torchstray.compat.spare_keys import SpareKey

Cast = Callable[[tuple[Any, ...]], tuple[Any, ...]]
"""Gives an operator's arguments as autocast passes them on."""


@dataclass(frozen=True)
class RegisteredRule:
    call: Callable[..., Any]
    """Casts the arguments, and calls the operator."""
    is_python: bool
    """A rule in C++ sees CPU tensors, and so casts nothing."""


_KEY = SpareKey("AutocastHPU")
_HEADER = "include/ATen/autocast_mode.h"

casting = _KEY.switched_on_for
is_any_autocast_enabled = torch._C._is_any_autocast_enabled


@cache
def operators_listed_in(macro: str) -> tuple[str, ...]:
    """A list such as `AT_FORALL_FP32`, from the header that ships with torch. It varies by version."""
    header = Path(torch.__file__).parent / _HEADER
    text = header.read_text() if header.exists() else ""
    definition = re.search(rf"#define {macro}\(_\)((?:.*\\\n)*.*)", text)
    if definition is None:
        raise UnsupportedTorchError(f"{macro} in {_HEADER}")
    entries = re.findall(r"\b_\((\w+)(?:, (\w+))?\)", definition[1])
    return tuple(f"{name}.{overload}" if overload else name for name, overload in entries)


def has_mps_rule(operator: str) -> bool:
    """Whether MPS's autocast has a rule for an aten operator. Every build of torch has these rules."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", "AutocastMPS")


def casts_registered(casts: Mapping[str, Cast]) -> AbstractContextManager[None]:
    """Register a cast for each aten operator, by `name` or `name.overload`. `casting` switches them on."""
    return _KEY.registered({name: partial(_cast_and_call, cast) for name, cast in casts.items()})


def registered_rule(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> RegisteredRule | None:
    """The rule for CUDA's autocast that a library registered with its operator, if `func` is one."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        name = func._qualified_op_name
        if name.startswith("aten::"):
            return None
        func = getattr(func, torch._C._jit_resolve_packet(name, *args, **kwargs))
    if not isinstance(func, torch._ops.OpOverload) or func.namespace in ("aten", "prim"):
        return None
    found = re.search(r"^AutocastCUDA: .*", torch._C._dispatch_dump(func.name()), re.MULTILINE)
    if found is None or "fallthrough" in found[0]:
        return None
    kernel: Any = torch.library.get_kernel(func, DispatchKey.AutocastCUDA)
    return RegisteredRule(
        partial(kernel.call_boxed, DispatchKeySet(DispatchKey.AutocastCUDA)), ".cpp:" not in found[0]
    )


def without_cpu_autocast(call: Callable[[], Any]) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
        return call()


def _cast_and_call(cast: Cast, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return operator(*cast(args), **kwargs)
