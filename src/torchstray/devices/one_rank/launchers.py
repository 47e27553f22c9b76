"""Launchers start one rank, and no other."""

import inspect
import os
import runpy
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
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


def patches(rank: int) -> Iterator[Patch]:
    for module in (torch.multiprocessing, import_module("torch.multiprocessing.spawn")):
        yield around(module, "start_processes", partial(_spawn, rank), _REASON)


def _spawn(rank: int, machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    work = partial(_call_as, rank % given.get("nprocs", 1), given["fn"]) if rank else given["fn"]
    return original(**given | {"fn": work, "nprocs": 1})


def _call_as(rank: int, work: Function, _first: int, /, *args: Any) -> Any:
    return work(rank, *args)


def _torchrun(rank: int, module: ModuleType) -> Iterator[Patch]:
    yield around(module, "launch_agent", partial(_launch, rank), _REASON)


def _launch(
    rank: int, machine: Machine, original: Function, config: Any, entrypoint: Any, args: list[Any], **_: Any
) -> dict[int, Any]:
    """`torchrun` and `accelerate launch` end here. No node is asked to join."""
    variables = rank_variables(config.nproc_per_node, config.max_nodes, rank) | {
        "TORCHELASTIC_RUN_ID": config.run_id or "none",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }
    with patched(Patch(os.environ, *variable, "torchrun sets it.") for variable in variables.items()):
        if callable(entrypoint):
            return {rank: entrypoint(*args)}
        words = [str(word).replace("${local_rank}", variables["LOCAL_RANK"]) for word in args]
        if entrypoint == sys.executable:
            _run_here(words[words[0] == "-u" :])
        elif status := subprocess.run([entrypoint, *words], check=False).returncode:
            raise SystemExit(status if status > 0 else 128 - status)
    return {rank: None}


def _run_here(words: list[str]) -> None:
    """As `python WORDS` would. A new Python would compile the script before it joined the simulation."""
    is_module = words[0] == "-m"
    arguments = words[is_module:]
    folder = Path.cwd() if is_module else Path(arguments[0]).resolve().parent
    reason = "The program reads it."
    with patched(
        [Patch(sys, "argv", arguments, reason), Patch(sys, "path", [str(folder), *sys.path], reason)]
    ):
        if is_module:
            runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(arguments[0]).absolute()), run_name="__main__")


def _lightning(module: ModuleType) -> Iterator[Patch]:
    owner, name = STARTS_OTHER_RANKS
    yield around(getattr(module, owner), name, _start_no_other, _REASON)


def _start_no_other(machine: Machine, original: Function, launcher: Any) -> None:
    """Lightning's first process is rank 0. It sets its own variables here too."""
    with patched([Patch(launcher, "num_processes", 1, _REASON)]):
        original(launcher)
    os.environ["WORLD_SIZE"] = str(launcher.num_processes * launcher.num_nodes)


def late_patches(rank: int) -> dict[str, PatchesFor]:
    return {
        "torch.distributed.launcher.api": partial(_torchrun, rank),
        **dict.fromkeys(LIGHTNING_LAUNCHERS, _lightning),
    }
