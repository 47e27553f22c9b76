"""Which devices have a kernel for an operator, and which kernels of CUDA check their arguments' devices.

The dispatcher of a CPU build knows neither. The declarations from which torch generates its kernels ship in
every wheel, so they are read from there, and always match the installed version. A few regular expressions
take 30 ms where a YAML parser takes seconds and would be one more dependency.
"""

import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

_CUDA_KERNEL = re.compile(r"^    (\w+, *)*CUDA *[,:]|^  (structured_delegate|ufunc_inner_loop):", re.M)
_KEYS = re.compile(r"^    ([\w, ]+): ", re.M)
_DELEGATE = re.compile(r"^  structured_delegate: (\S+)", re.M)
_NO_CHECK = re.compile(r"^  device_check: NoCheck", re.M)
_STRUCTURED = re.compile(r"^  (structured: True|structured_delegate:)", re.M)


@dataclass(frozen=True)
class CudaKernel:
    checks_devices: bool
    """Whether generated code compares the devices of its arguments before the kernel runs."""
    structured: bool


def cuda_kernel(operator: str) -> CudaKernel | None:
    """The CUDA kernel of an aten operator such as `add.Tensor`, if it has one of its own."""
    declaration = _declarations().get(operator, "")
    if not _CUDA_KERNEL.search(declaration):
        return None
    return CudaKernel(not _NO_CHECK.search(declaration), bool(_STRUCTURED.search(declaration)))


def dispatch_keys(operator: str) -> set[str]:
    """Such as "CPU", "MPS" and "CompositeExplicitAutograd", for an aten operator such as `add.Tensor`."""
    declaration = _declarations().get(operator, "")
    lists = _KEYS.findall(declaration.partition("\n  dispatch:")[2])
    keys = {key.strip() for listed in lists for key in listed.split(",")}
    if delegate := _DELEGATE.search(declaration):
        keys |= dispatch_keys(delegate[1])
    return keys


def declared_operators() -> list[str]:
    return list(_declarations())


@cache
def _declarations() -> dict[str, str]:
    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    return {entry.partition("(")[0]: entry for entry in text.split("\n- func: ")[1:]}
