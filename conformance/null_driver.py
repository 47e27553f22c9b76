"""Builds null_driver.c, and starts a process in which the CUDA build of torch runs on it."""

import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

_SOURCE = Path(__file__).with_suffix(".c")
_IMPORTED = re.compile(r" U ((?:__cuda|cu(?:da|blas|solver|sparse|fft)?[A-Z]|cublasLt|nvrtc|nccl)\w+)")
# torch opens these two by name, so that a preloaded symbol is not enough: the library must bear the name.
_SONAMES = ("libcuda.so.1", "libnvrtc.so.13")
# CUDA's types come with torch, but for one header that only its compiler has.
_HOST_DEFINES = """
#define __device_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
"""


def is_loaded() -> bool:
    """Whether this process runs on the null driver."""
    return _SONAMES[0] in os.environ.get("LD_PRELOAD", "")


def run_python(arguments: list[str], **card) -> int:
    """Run Python on the null driver, and give its exit status. `card` is as for `environment`."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "LD_PRELOAD": " ".join(map(str, _build(Path(folder)))),
            "USE_PYTORCH_KERNEL_CACHE": "0",
            **environment(**card),
        }
        return subprocess.run([sys.executable, *arguments], env=os.environ | settings).returncode


def environment(
    capability: tuple[int, int] = (8, 0),
    capacity: int = 2**34,
    measures_memory: bool = False,
    processors: int = 108,
    threads_each: int = 2048,
) -> dict[str, str]:
    """The variables that describe the card. A process may change them until it first uses CUDA.

    With `measures_memory`, the caching allocator is on and large copies are skipped, so that a job of any
    size takes little real memory. Without it, every tensor starts as zeros, whatever ran before it.
    """
    return {
        "NULL_DRIVER_MAJOR": str(capability[0]),
        "NULL_DRIVER_MINOR": str(capability[1]),
        "NULL_DRIVER_PROCESSORS": str(processors),
        "NULL_DRIVER_THREADS": str(threads_each),
        "NULL_DRIVER_CAPACITY": str(capacity),
        "NULL_DRIVER_LARGEST_COPY": str(2**16 if measures_memory else capacity),
        **({} if measures_memory else {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
    }


def _build(folder: Path) -> list[Path]:
    torch = Path(find_spec("torch").origin).parent
    libraries = [
        path for pattern in ("*cuda*.so", "*nvrtc.so", "*python.so") for path in torch.glob(f"lib/{pattern}")
    ]
    names = set(_IMPORTED.findall(subprocess.check_output(["nm", "-D", "-u", *libraries], text=True)))
    rest = folder / "rest.c"
    rest.write_text("".join(f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in names))
    versions = folder / "versions"
    versions.write_text("libnvrtc.so.13 { nvrtc*; };")
    (folder / "crt").mkdir()
    (folder / "crt/host_defines.h").write_text(_HOST_DEFINES)
    headers = [f"-I{folder}", f"-I{torch.parent}/nvidia/cu13/include"]
    command = ["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", *headers, _SOURCE, rest]
    for soname in _SONAMES:
        linking = f"-Wl,-soname,{soname},--version-script,{versions}"
        subprocess.run([*command, linking, "-o", folder / soname], check=True)
    return [folder / soname for soname in _SONAMES]
