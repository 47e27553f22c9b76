"""What needs a real GPU. Each says so, and does not fail in some way that looks like the program's fault."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from torchstray.compat.late_patching import PatchesFor
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around, not_simulated, replace_functions, returns, simulated_class

_REASON = "It needs a real GPU."
_GRAPHS = not_simulated("CUDA graphs")
_RAW_MEMORY = not_simulated("direct use of CUDA's memory")


def patches() -> Iterator[Patch]:
    functions = {
        **dict.fromkeys(("graph_pool_handle", "make_graphed_callables"), _GRAPHS),
        **dict.fromkeys(("caching_allocator_alloc", "change_current_allocator"), _RAW_MEMORY),
        **dict.fromkeys(("cudart", "current_blas_handle"), not_simulated("direct use of CUDA's libraries")),
        "_compile_kernel": not_simulated("CUDA kernels"),
    }
    yield from replace_functions((torch.cuda,), functions, _REASON, backend="cuda")
    yield around(torch.UntypedStorage, "_share_cuda_", _share, _REASON, backend="cuda")
    yield around(torch.autograd.profiler.profile, "__init__", _profile_cpu, _REASON, backend="cuda")
    markers = dict.fromkeys(("__enter__", "__exit__"), returns(None))
    yield from replace_functions((torch.autograd.profiler.emit_nvtx,), markers, _REASON, backend="cuda")
    for owner, name, refuse in (
        (torch.cuda, "CUDAGraph", _GRAPHS),
        (torch.cuda, "graph", _GRAPHS),
        (torch.accelerator, "Graph", _GRAPHS),
        (torch.cuda, "MemPool", _RAW_MEMORY),
        (torch.cuda, "ExternalStream", not_simulated("another library's CUDA stream")),
    ):
        if original := getattr(owner, name, None):
            yield Patch(
                owner, name, simulated_class(original, refuse, instances=original, backend="cuda"), _REASON
            )


def _share(machine: Machine, original: Function, storage: torch.UntypedStorage, /) -> Any:
    if machine.is_accelerator(storage.device):
        raise NotSimulatedError.for_lack_of("sending a CUDA tensor to another process")
    raise RuntimeError("_share_cuda_: only available on CUDA")


def _profile_cpu(machine: Machine, original: Function, /, *args: Any, **options: Any) -> None:
    if options.pop("use_cuda", False) or options.get("use_device") == "cuda":
        machine.add_caveat("torch's profiler recorded only the CPU.")
        options |= {"use_device": None, "use_cpu": True}
    original(*args, **options)


def _triton(module: ModuleType) -> Iterator[Patch]:
    kernels = [getattr(module, name) for name in ("JITFunction", "Autotuner") if name in vars(module)]
    yield from replace_functions(
        tuple(kernels), {"run": not_simulated("Triton kernels")}, _REASON, backend="cuda"
    )


def _extensions(module: ModuleType) -> Iterator[Patch]:
    for name in ("load", "load_inline"):
        yield around(module, name, _build_extension, _REASON, backend="cuda")


def _build_extension(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    sources = args[1] if len(args) > 1 else kwargs.get("sources", ())
    files = [sources] if isinstance(sources, str) else sources
    inline = args[2] if original.__name__ == "load_inline" and len(args) > 2 else kwargs.get("cuda_sources")
    if inline or kwargs.get("with_cuda") or any(str(file).endswith((".cu", ".cuh")) for file in files):
        raise NotSimulatedError.for_lack_of("CUDA extensions")
    return original(*args, **kwargs)


LATE_PATCHES: dict[str, PatchesFor] = {
    "triton.runtime": _triton,
    "torch.utils.cpp_extension": _extensions,
}
