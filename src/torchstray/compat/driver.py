"""The bindings through which torch's Python code reaches a GPU's driver."""

from types import BuiltinFunctionType

import torch

_PREFIXES = ("_cuda_", "_nccl_", "_accelerator_")
_NEED_NO_DRIVER = frozenset(
    {
        "_accelerator_getAllocatorSettings",
        "_accelerator_setAllocatorSettings",
        "_cuda_getAllocatorBackend",
        "_cuda_getArchFlags",
        "_cuda_getCompiledVersion",
        "_cuda_get_conv_benchmark_empty_cache",
        "_cuda_get_cudnn_benchmark_limit",
        "_cuda_isInBadFork",
        "_cuda_set_cudnn_benchmark_limit",
        "_cuda_tunableop_is_enabled",
        "_nccl_version",
        "_nccl_version_suffix",
    }
)

BINDINGS = torch._C


def driver_bindings() -> list[str]:
    """The names in `BINDINGS` that this build has. Any that torch adds later are included."""
    return [
        name
        for name, value in vars(BINDINGS).items()
        if name.startswith(_PREFIXES)
        and isinstance(value, BuiltinFunctionType)
        and name not in _NEED_NO_DRIVER
    ]


def forget_device_modules() -> None:
    """`torch.get_device_module()` remembers which accelerator it found."""
    torch.get_device_module.cache_clear()


def release_workspaces() -> None:
    """On a real GPU, give back the memory that cuBLAS keeps after its first call."""
    BINDINGS._cuda_clearCublasWorkspaces()


def listed_gpus() -> list[int] | list[str]:
    """The entries of `CUDA_VISIBLE_DEVICES` that the driver heeds."""
    return torch.cuda._parse_visible_devices()
