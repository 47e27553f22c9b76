"""Steers code that has a plain path beside its Triton or flash-attn one to the plain path.

Such code asks whether the library is there, and is told no. An import with no way around it still works.
"""

import builtins
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from torchstray.compat.imports import asked_first, import_is_optional, importing_package, is_being_imported
from torchstray.compat.late_patching import patched_on_import
from torchstray.compat.patching import Patch, patched
from torchstray.devices.backend import Function
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around

SETTING = "TORCHSTRAY_HIDE_GPU_LIBRARIES"
_LIBRARIES = (
    "triton",
    "flash_attn",
    "flash_attn_3",
    "flash_attn_interface",
    "flashinfer",
    "xformers",
    "sageattention",
    "mamba_ssm",
    "causal_conv1d",
)
_CHOOSE_ATTENTION = "_check_and_adjust_attn_implementation"
_REASON = "The kernels of these libraries need a real GPU."


@contextmanager
def steering_to_plain_paths(machine: Machine) -> Iterator[None]:
    if os.environ.get(SETTING) == "0":
        yield
        return
    late = {**dict.fromkeys(_LIBRARIES, _once_imported), "transformers.modeling_utils": _transformers}
    with (
        patched([around(importlib.util, "find_spec", _find_spec, _REASON)]),
        patched_on_import(late),
        asked_first(_Finder(machine)),
    ):
        yield


class _Finder:
    """Finds nothing, and refuses the first import of a library if that import is optional."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in _LIBRARIES and is_being_imported() and PathFinder.find_spec(name):
            _refuse_if_optional(self._machine, name)


def _once_imported(library: ModuleType) -> Iterator[Patch]:
    """No finder hears of a module that has been imported."""

    def import_(machine: Machine, original: Function, /, name: str, *args: Any, **kwargs: Any) -> Any:
        is_relative = args[3] if len(args) > 3 else kwargs.get("level")
        if name.partition(".")[0] == library.__name__ and not is_relative:
            _refuse_if_optional(machine, library.__name__)
        return original(name, *args, **kwargs)

    yield around(builtins, "__import__", import_, _REASON)
    yield around(importlib, "import_module", import_, _REASON)


def _refuse_if_optional(machine: Machine, library: str) -> None:
    if _is_asked_from_outside() and import_is_optional():
        _say_hidden(machine, library)
        raise ModuleNotFoundError(f"No module named {library!r}: torchstray hides it.", name=library)


def _find_spec(machine: Machine, original: Function, /, name: str, package: str | None = None) -> Any:
    spec, library = original(name, package), name.partition(".")[0]
    if spec is None or library not in _LIBRARIES or not _is_asked_from_outside():
        return spec
    _say_hidden(machine, library)
    return None


def _is_asked_from_outside() -> bool:
    """Torch keeps its answer for the life of the process, and the libraries need each other."""
    return importing_package() not in ("torch", *_LIBRARIES)


def _say_hidden(machine: Machine, library: str) -> None:
    machine.add_caveat(
        f"{library} needs a real GPU, so it was hidden from code that can do without it. "
        f"That code took its plain path, and the other was not checked. {SETTING}=0 turns this off."
    )


def _transformers(module: ModuleType) -> Iterator[Patch]:
    if hasattr(module.PreTrainedModel, _CHOOSE_ATTENTION):
        yield around(module.PreTrainedModel, _CHOOSE_ATTENTION, _choose_attention, _REASON)


def _choose_attention(
    machine: Machine, original: Function, model: Any, /, attn_implementation: Any, *args: Any, **kwargs: Any
) -> Any:
    """A model that is asked for flash attention gets its default, whether or not flash-attn is installed."""
    if "flash" in str(attn_implementation) and getattr(model, "_supports_flash_attn", True):
        machine.add_caveat(
            f"transformers used its default attention in place of {attn_implementation}, which needs a real "
            f"GPU. {SETTING}=0 turns this off."
        )
        attn_implementation = None
    return original(model, attn_implementation, *args, **kwargs)
