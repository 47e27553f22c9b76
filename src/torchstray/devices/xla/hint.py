"""Under another simulated device, torch_xla is absent, and a TPU script is told about `--device xla`."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from torchstray.compat.imports import asked_first, is_being_imported
from torchstray.compat.patching import Patch, patched
from torchstray.device_names import how_to_simulate
from torchstray.devices.machine import Machine

_PACKAGE = "torch_xla"
_HINT = how_to_simulate("xla")


class _Finder:
    """Finds nothing. A library that only asks whether torch_xla is there gets a plain no."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == _PACKAGE and is_being_imported():
            simulating = f"torchstray is simulating {self._machine.backend.name}."
            raise ModuleNotFoundError(f"No module named {name!r}. {simulating} {_HINT}", name=name)


def _hiding_an_installed_one() -> Iterator[Patch]:
    find = PathFinder.find_spec

    def find_spec(name: str, *args: Any, **kwargs: Any) -> ModuleSpec | None:
        return None if name == _PACKAGE else find(name, *args, **kwargs)

    if find(_PACKAGE) is not None:
        reason = (
            "Training frameworks prefer XLA wherever it is installed, and would slip past the simulation."
        )
        yield Patch(PathFinder, "find_spec", staticmethod(find_spec), reason)


@contextmanager
def hinting_at_xla(machine: Machine) -> Iterator[None]:
    with patched(_hiding_an_installed_one()), asked_first(_Finder(machine)):
        yield
