"""Launchers start rank 0, and no other."""

import inspect
import os
import subprocess
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

import torch.multiprocessing

from torchstray.compat.late_patching import PatchesFor
from torchstray.compat.patching import Patch, patched
from torchstray.compat.processes import LIGHTNING_LAUNCHERS, STARTS_OTHER_RANKS
from torchstray.devices.backend import Function
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around
from torchstray.rank_variables import rank_variables

_REASON = "It starts a process for each rank."


def patches() -> Iterator[Patch]:
    for module in (torch.multiprocessing, import_module("torch.multiprocessing.spawn")):
        yield around(module, "start_processes", _start_first, _REASON)


def _start_first(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return original(**inspect.signature(original).bind(*args, **kwargs).arguments | {"nprocs": 1})


def _torchrun(module: ModuleType) -> Iterator[Patch]:
    yield around(module, "launch_agent", _launch_first, _REASON)


def _launch_first(
    machine: Machine, original: Function, config: Any, entrypoint: Any, args: list[Any], **_: Any
) -> dict[int, Any]:
    """`torchrun` and `accelerate launch` end here. No node is asked to join."""
    variables = rank_variables(config.nproc_per_node, config.max_nodes) | {
        "TORCHELASTIC_RUN_ID": config.run_id or "none",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }
    with patched(Patch(os.environ, *variable, "torchrun sets it.") for variable in variables.items()):
        if callable(entrypoint):
            return {0: entrypoint(*args)}
        words = [str(word).replace("${local_rank}", "0") for word in args]
        if status := subprocess.run([entrypoint, *words], check=False).returncode:
            raise SystemExit(status if status > 0 else 128 - status)
    return {0: None}


def _lightning(module: ModuleType) -> Iterator[Patch]:
    owner, name = STARTS_OTHER_RANKS
    yield around(getattr(module, owner), name, _start_no_other, _REASON)


def _start_no_other(machine: Machine, original: Function, launcher: Any) -> None:
    """Lightning's first process is rank 0. It sets its own variables here too."""
    with patched([Patch(launcher, "num_processes", 1, _REASON)]):
        original(launcher)
    os.environ["WORLD_SIZE"] = str(launcher.num_processes * launcher.num_nodes)


LATE_PATCHES: dict[str, PatchesFor] = {
    "torch.distributed.launcher.api": _torchrun,
    **dict.fromkeys(LIGHTNING_LAUNCHERS, _lightning),
}
