"""Compilers would trace into the simulation or hide calls from it, so what they are given runs eagerly."""

import copy
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from torchstray.compat import internals
from torchstray.compat.frames import frame_beyond_ours, is_internal
from torchstray.compat.function_modes import is_on, switched_off
from torchstray.compat.imports import is_compiler_imported
from torchstray.compat.late_patching import PatchesFor
from torchstray.compat.modules import global_hooks
from torchstray.compat.patching import Patch, patched
from torchstray.devices.backend import Function
from torchstray.devices.calls import run_on
from torchstray.devices.machine import DeviceLike, Machine
from torchstray.devices.patches import traces
from torchstray.devices.placement import tensors_in
from torchstray.devices.replacing import around, around_internal, simulated_function
from torchstray.state import tags

_REASON = "A compiler cannot work with the simulation's function mode."
_COMPILED = "torch.compile ran eagerly."
_SCRIPTED = "TorchScript ran eagerly."
_UNCHECKED = "Code that TorchScript had already compiled ran unchecked."
_CONTROL_FLOW = "The functions given to operators such as torch.while_loop ran unchecked."
_EXPORTED = "A model was exported as if it were on the CPU."
_REALLY_COMPILE = "_torchstray_compile"
_FRAMES_OF_A_PATCH = 2
_OUR_FRAMES = 3
"""Between a caller and TorchScript, which looks up the names that a class uses in the caller's frame."""


def patches() -> Iterator[Patch]:
    yield around(torch, "compile", _compile, _REASON)
    yield around_internal(internals.HAS_GLOBAL_HOOK, _has_programs_own_hook)
    yield around(torch.jit, "script", _script, _REASON)
    for name in ("trace", "trace_module"):
        yield around(torch.jit, name, _trace, _REASON)
    for name in ("freeze", "optimize_for_inference"):
        yield around(torch.jit, name, _optimize, _REASON)
    is_instance = simulated_function(type.__instancecheck__, _is_script_module)
    yield Patch(type(torch.jit.ScriptModule), "__instancecheck__", is_instance, _REASON)
    yield around(torch.jit, "save", _save, "What ran eagerly has yet to be compiled.")
    yield around(torch.jit, "load", _load, "It would put the weights on a real device.")
    yield around_internal(internals.SCRIPT_METHOD_CALL, partial(_call_unchecked, _UNCHECKED))
    yield around_internal(internals.SCRIPT_FUNCTION_CALL, partial(_call_unchecked, _UNCHECKED))
    yield around(torch.export, "export", _export, _REASON)
    yield around(torch, "cond", _cond, "Its backward needs branches that the compiler has rewritten.")
    yield around_internal(internals.HIGHER_ORDER_CALL, partial(_call_unchecked, _CONTROL_FLOW))


def eager_from_the_start(machine: Machine) -> None:
    """Functions may have been given to `torch.compile` before the simulation began."""
    if is_compiler_imported():
        _force_eager(machine)


class _Stance:
    is_eager = was_compile_called = False


def was_compile_called(machine: Machine) -> bool:
    return machine.part(_Stance).was_compile_called


def _force_eager(machine: Machine) -> None:
    stance = machine.part(_Stance)
    if not stance.is_eager:
        stance.is_eager = True
        machine.cleanup.callback(torch.compiler.set_stance("force_eager").__exit__, None, None, None)


def _compile(machine: Machine, original: Function, /, model: Any = None, **options: Any) -> Any:
    machine.add_caveat(_COMPILED)
    machine.part(_Stance).was_compile_called = True
    _force_eager(machine)
    # The real wrapper, for its `_orig_mod`. Any other backend would be loaded for nothing.
    wrap = partial(original, backend="eager", disable=options.get("disable", False))
    return wrap if model is None else wrap(model)


def _has_programs_own_hook(machine: Machine, original: Function, /) -> bool:
    return any(not str(getattr(hook, "__module__", "")).startswith("torchstray.") for hook in global_hooks())


def _cond(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    def branch(pred: Any, true_fn: Function, false_fn: Function, operands: Any = ()) -> Any:
        return (true_fn if pred else false_fn)(*operands)

    return (branch if is_on() else original)(*args, **kwargs)


def _script(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    caller = frame_beyond_ours()
    if not is_on() or (caller is not None and is_internal(caller.f_code.co_filename)):
        # torch compiles some of its own functions when they are imported, and needs their graphs.
        if args and isinstance(args[0], type):
            kwargs = {"_frames_up": _OUR_FRAMES} | kwargs
        return _really_compile(original, args, kwargs)
    machine.add_caveat(_SCRIPTED)
    flag = internals.JIT_IS_ENABLED
    with patched([Patch(flag.owner, flag.name, False, flag.reason)]):
        original(*args, **kwargs)
    target = args[0] if args else next(kwargs[name] for name in ("obj", "func", "mod") if name in kwargs)
    if not isinstance(target, nn.Module) or isinstance(target, torch.jit.ScriptModule):
        return target
    # Like a real ScriptModule, it is a second object with the same weights.
    scripted = copy.copy(target)
    vars(scripted)[_REALLY_COMPILE] = partial(_really_compile, original, args, kwargs)
    vars(scripted)["save"] = partial(torch.jit.save, scripted)
    vars(scripted)["original_name"] = type(target).__name__
    return scripted


def _is_script_module(machine: Machine, original: Function, kind: type, value: object) -> bool:
    """The program is told that what it scripted is a ScriptModule. torch and torchstray would look inside."""
    if original(kind, value):
        return True
    if not (isinstance(value, nn.Module) and _REALLY_COMPILE in vars(value)):
        return False
    is_asked_by_program = not is_internal(sys._getframe(_FRAMES_OF_A_PATCH).f_code.co_filename)
    return is_asked_by_program and kind in (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule)  # type: ignore[attr-defined]


def _trace(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    eager = _script(machine, original, *args, **kwargs)
    if isinstance(eager, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return eager
    return traces.checked(eager, original, args, kwargs)


def _really_compile(compiler: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with switched_off():
        return compiler(*args, **kwargs)


def _optimize(machine: Machine, original: Function, /, mod: Any, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(mod, _REALLY_COMPILE):
        return original(mod, *args, **kwargs)
    with suppress(RuntimeError):  # It gives its warnings, and then finds that nothing was compiled.
        original(mod, *args, **kwargs)
    return mod


def _save(machine: Machine, original: Function, /, m: Any, *args: Any, **kwargs: Any) -> Any:
    if compile_now := getattr(m, _REALLY_COMPILE, None):
        machine.add_caveat(_EXPORTED)
        traces.note_saved(machine, m)
        m = compile_now()
    return original(m, *args, **kwargs)


def _load(
    machine: Machine,
    original: Function,
    /,
    f: Any,
    map_location: DeviceLike | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    module = original(f, "cpu", *args, **kwargs)
    traces.note_loaded(machine, module)
    return module if map_location is None else module.to(map_location)


def _call_unchecked(caveat: str, machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    devices = map(tags.device_of, tensors_in((*args, *kwargs.values())))
    device = next(filter(machine.is_accelerator, devices), None)
    if device is None or not is_on():
        return original(*args, **kwargs)
    machine.add_caveat(caveat)
    with switched_off():
        return run_on(machine, device, lambda *_: original(*args, **kwargs), (*args, *kwargs.values()), {})


def _export(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    machine.add_caveat(_EXPORTED)
    with switched_off():
        return original(*args, **kwargs)


def _onnx(module: ModuleType) -> Iterator[Patch]:
    yield around(module, "export", _export, _REASON)


LATE_PATCHES: dict[str, PatchesFor] = {"torch.onnx": _onnx}
