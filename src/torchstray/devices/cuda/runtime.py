"""Which GPUs there are, what they can do, and which one is current."""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from torchstray.compat import internals
from torchstray.compat.driver import BINDINGS
from torchstray.compat.frames import frame_beyond_ours
from torchstray.compat.patching import Patch
from torchstray.devices import machine as machines
from torchstray.devices.backend import Function
from torchstray.devices.cards import GpuSpec
from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.machine import DeviceLike, Machine
from torchstray.devices.replacing import around_internal, replace_functions, returns, supply_functions

_NO_DRIVER = "There is no driver to ask."
_CUDA_VERSION = "12.8"
_CUDNN_VERSION = 91002
_DTYPES = frozenset(value for value in vars(torch).values() if isinstance(value, torch.dtype))


def patches() -> Iterator[Patch]:
    for targets, functions in (
        ((torch.cuda, torch.cuda.random), _DEVICES),
        ((torch.cuda,), _PROPERTIES),
        ((BINDINGS,), _BINDINGS),
        ((torch.accelerator,), {"get_device_capability": returns({"supported_dtypes": set(_DTYPES)})}),
        ((torch.backends.cuda,), _BACKEND),
        ((torch.backends.cudnn,), _CUDNN),
        ((torch.cuda.nvtx,), dict.fromkeys(("range_push", "range_pop", "range_start"), returns(0))),
        ((torch.cuda.nvtx,), dict.fromkeys(("range_end", "mark"), returns(None))),
        ((torch.cuda.profiler,), dict.fromkeys(("start", "stop"), returns(None))),
    ):
        yield from replace_functions(targets, functions, _NO_DRIVER, backend="cuda")
    yield from supply_functions(BINDINGS, _BINDINGS_OF_EVERY_BUILD, _NO_DRIVER, backend="cuda")
    yield around_internal(internals.CUDA_LAZY_INIT, _lazy_init, backend="cuda")
    yield around_internal(internals.FLATTENS_RNN_WEIGHTS, returns(False), backend="cuda")
    flag = internals.CUDA_INITIALIZED
    yield Patch(flag.owner, flag.name, True, flag.reason)
    if torch.version.cuda is None:
        yield Patch(torch.version, "cuda", _CUDA_VERSION, "Programs parse it once they have seen a GPU.")
        flop_counter = logging.getLogger("torch.utils.flop_counter")
        yield Patch(flop_counter, "disabled", True, "Told of CUDA, it warns that this build has no Triton.")
    if "USE_HUB_KERNELS" not in os.environ:
        yield Patch(
            os.environ, "USE_HUB_KERNELS", "NO", "transformers downloads GPU kernels when it sees one."
        )


def gpu(machine: Machine, device: DeviceLike | None = None) -> torch.device:
    """The GPU that an optional `device` argument of `torch.cuda` means."""
    if isinstance(device, torch.cuda.device):
        device = device.idx
    if device is None or (isinstance(device, int) and device < 0):
        device = machine.current
    if not isinstance(device, int) and torch.device(device).type != "cuda":
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return machine.resolve(device)


def _current_device(machine: Machine) -> int:
    return gpu(machine).index


def _set_device(machine: Machine, device: DeviceLike) -> None:
    if not isinstance(device, int | torch.cuda.device) and torch.device(device).index is None:
        raise ValueError(f"Expected a torch.device with a specified index or an integer, but got:{device}")
    if not isinstance(device, int) or device >= 0:
        machine.thread.index = gpu(machine, device).index


def _exchange_device(machine: Machine, index: int) -> int:
    if index < 0:
        return -1
    previous = machine.thread.index
    _set_device(machine, index)
    return previous


def _synchronize(machine: Machine, device: DeviceLike | None = None) -> None:
    gpu(machine, device)


def _properties(machine: Machine, device: DeviceLike | None = None) -> GpuSpec:
    machine.initialize()
    if isinstance(device, int) and device >= machine.visible_count:
        raise AssertionError("Invalid device id")
    return replace(machine.card, pci_bus_id=gpu(machine, device).index)


def _lazy_init(machine: Machine, original: Function) -> None:
    caller = frame_beyond_ours()
    if caller is not None and internals.CUDA_LAZY_INIT.name not in caller.f_code.co_names:
        # No Python code names it, so C++ is about to use a real GPU.
        raise NotSimulatedError.for_lack_of("this call, which uses CUDA from C++")
    machine.initialize()


def _fail_in_fork(machine: Machine, device: torch.device, call: Callable[[], Any]) -> Any:
    raise torch.AcceleratorError("CUDA error: initialization error")


def _after_fork() -> None:
    machine = machines.running
    if machine is not None and machine.backend.name == "cuda" and machine.is_bad_fork:
        machine.wrap_calls(_fail_in_fork)


# It cannot be unregistered, and does nothing outside a simulation.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

_DEVICES: dict[str, Function] = {
    "is_available": lambda machine: machine.visible_count > 0,
    "device_count": lambda machine: machine.visible_count,
    "current_device": _current_device,
    "set_device": _set_device,
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": _exchange_device,
    "init": Machine.initialize,
    "is_initialized": lambda machine: machine.is_initialized,
    "_is_in_bad_fork": lambda machine: machine.is_bad_fork,
    "synchronize": _synchronize,
    "is_current_stream_capturing": returns(False),
    **dict.fromkeys(("ipc_collect", "_sleep"), returns(None)),
}
_PROPERTIES: dict[str, Function] = {
    "get_device_properties": _properties,
    "get_arch_list": lambda machine: [f"sm_{machine.card.major}{machine.card.minor}"],
    "can_device_access_peer": lambda machine, device, peer_device: (
        gpu(machine, device) is not gpu(machine, peer_device)
    ),
    **dict.fromkeys(("utilization", "memory_usage", "temperature", "power_draw", "clock_rate"), returns(0)),
}
_BINDINGS_OF_EVERY_BUILD: dict[str, Function] = {
    "_cuda_init": Machine.initialize,
    "_cuda_synchronize": _synchronize,
    "_cuda_getDevice": _current_device,
    "_cuda_setDevice": _set_device,
}
_BINDINGS: dict[str, Function] = {
    "_cuda_getDeviceCount": _DEVICES["device_count"],
    "_cuda_isCurrentStreamCapturing": returns(False),
    "_cuda_clearCublasWorkspaces": returns(None),
    "_get_accelerator": returns(torch.device("cuda")),
    "_accelerator_getAccelerator": returns(torch.device("cuda")),
    "_accelerator_getDeviceIndex": _current_device,
    "_accelerator_setDeviceIndex": _set_device,
    "_accelerator_exchangeDevice": _exchange_device,
    "_accelerator_maybeExchangeDevice": _exchange_device,
    "_accelerator_synchronizeDevice": _synchronize,
}
_BACKEND: dict[str, Function] = {
    "is_built": returns(True),
    # A program that is told yes may call the kernel by its private name, and the CPU has none of them.
    **dict.fromkeys(
        ("can_use_flash_attention", "can_use_efficient_attention", "can_use_cudnn_attention"), returns(False)
    ),
}
_CUDNN: dict[str, Function] = {
    "is_available": returns(True),
    "version": returns(_CUDNN_VERSION),
    "is_acceptable": lambda machine, tensor: (
        torch.backends.cudnn.enabled
        and tensor.is_cuda
        and tensor.dtype in torch.backends.cudnn.CUDNN_TENSOR_DTYPES
    ),
}
