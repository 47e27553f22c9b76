"""A stand-in for the `torch_xla` package, which is there for as long as the simulation runs."""

import sys
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

import torch

from torchstray.compat.patching import Patch
from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.replacing import returns
from torchstray.devices.xla import api

_ONE, _ZERO, _NOTHING = returns(1), returns(0), returns(None)

_MODULES: dict[str, Mapping[str, object]] = {
    "torch_xla": {
        "__version__": "2.9.0",
        "device": api.device,
        "devices": api.devices,
        "device_count": api.device_count,
        "sync": api.sync,
        "step": api.step,
        "compile": api.compile_step,
        "manual_seed": api.manual_seed,
        "launch": api.launch,
    },
    "torch_xla.runtime": {
        **dict.fromkeys(["world_size", "process_count", "local_process_count"], _ONE),
        **dict.fromkeys(["global_ordinal", "local_ordinal", "process_index", "host_index"], _ZERO),
        **dict.fromkeys(["global_device_count", "local_device_count"], api.device_count),
        **dict.fromkeys(["addressable_device_count", "global_runtime_device_count"], api.device_count),
        "device_type": returns("TPU"),
        "is_spmd": returns(False),
        "initialize_cache": _NOTHING,
    },
    "torch_xla.core": {},
    "torch_xla.core.xla_model": {
        **{f"REDUCE_{name.upper()}": name for name in ("sum", "mul", "and", "or", "min", "max")},
        **dict.fromkeys(
            ["wait_device_ops", "reduce_gradients", "set_replication", "broadcast_master_param"], _NOTHING
        ),
        "get_local_ordinal": _ZERO,
        "is_master_ordinal": returns(True),
        "xla_device_hw": returns("TPU"),
        "xla_device": api.xla_device,
        "get_xla_supported_devices": api.get_xla_supported_devices,
        "is_xla_tensor": api.is_xla_tensor,
        "mark_step": api.sync,
        "add_step_closure": api.add_step_closure,
        "optimizer_step": api.optimizer_step,
        "_fetch_gradients": api.fetch_gradients,
        "set_rng_state": api.manual_seed,
        "get_rng_state": api.get_rng_state,
        "get_memory_info": api.get_memory_info,
        "RateTracker": api.RateTracker,
        "master_print": api.master_print,
        "save": api.save,
        "send_cpu_data_to_device": api.send_cpu_data_to_device,
        "all_reduce": api.all_reduce,
        "all_gather": api.all_gather,
        "mesh_reduce": api.mesh_reduce,
        "rendezvous": api.rendezvous,
    },
    "torch_xla.distributed": {},
    "torch_xla.distributed.parallel_loader": {
        "MpDeviceLoader": api.MpDeviceLoader,
        "ParallelLoader": api.ParallelLoader,
    },
    "torch_xla.distributed.xla_multiprocessing": {
        "spawn": api.spawn,
        "MpModelWrapper": api.MpModelWrapper,
        "MpSerialExecutor": api.MpSerialExecutor,
    },
    "torch_xla.debug.metrics": {
        **dict.fromkeys(["metrics_report", "short_metrics_report"], api.metrics_report),
        **dict.fromkeys(["clear_all", "clear_counters", "clear_metrics"], _NOTHING),
    },
    # Scripts and libraries import these whether or not they use them.
    "torch_xla.debug": {},
    "torch_xla.debug.profiler": {},
    "torch_xla.distributed.spmd": {},
    "torch_xla.distributed.xla_backend": {},
    "torch_xla.test": {},
    "torch_xla.test.test_utils": {},
    "torch_xla.utils": {},
    "torch_xla.utils.utils": {},
    "torch_xla.utils.serialization": {},
}

_REMOVED = {
    "torch_xla.core.xla_model.get_ordinal": "torch_xla.runtime.global_ordinal",
    "torch_xla.core.xla_model.xrt_world_size": "torch_xla.runtime.world_size",
}
"""Names that old scripts use and torch_xla 2.7 removed, each with its successor."""

_SEARCH_PATH = f"{__file__}/torch_xla"
"""Where Python looks for any other submodule. No such folder can exist; `_NoOtherModules` answers for it."""


class NameNotSimulatedError(NotSimulatedError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


class ModuleNotSimulatedError(NotSimulatedError, ImportError):
    """Also an ImportError, so that a library's optional import works."""


class _NoOtherModules:
    def find_spec(self, name: str, target: object = None) -> NoReturn:
        raise ModuleNotSimulatedError(_not_simulated(name))


def patches() -> Iterator[Patch]:
    modules = {name: _module(name, contents) for name, contents in _MODULES.items()}
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
        yield Patch(sys.modules, name, module, "A TPU script must run without torch_xla, and never start it.")
    yield Patch(sys.path_importer_cache, _SEARCH_PATH, _NoOtherModules(), "Say what is not simulated.")
    yield Patch(
        torch, "xla", modules["torch_xla"], "torch finds a device's module here, as for checkpointing."
    )


def _module(name: str, contents: Mapping[str, object]) -> ModuleType:
    module = ModuleType(name, "torchstray's stand-in.")
    module.__spec__ = ModuleSpec(name, None, is_package=True)
    vars(module).update(contents, __path__=[_SEARCH_PATH], __getattr__=partial(_missing_name, name))
    return module


def _missing_name(module: str, name: str) -> NoReturn:
    if successor := _REMOVED.get(f"{module}.{name}"):
        error = AttributeError(f"module {module!r} has no attribute {name!r}")
        error.add_note(f"torch_xla 2.7 removed it. Use {successor}.")
        raise error
    raise NameNotSimulatedError(_not_simulated(f"{module}.{name}"))


def _not_simulated(name: str) -> str:
    return (
        f"{name} is not simulated by torchstray. "
        "This is a limit of the simulation, not a fault in the program."
    )
