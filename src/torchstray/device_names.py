"""What can be simulated, for the entry points that must say so before torch is imported."""

BACKENDS = {"cuda": "torchstray.devices.cuda", "xla": "torchstray.devices.xla.device"}
"""The registry: each device's name, and the module whose `BACKEND` describes it."""
DEFAULT_DEVICE = "cuda"
DEVICES_WITH_CARDS = ("cuda",)
"""Those that take a `--gpu-model`."""
NATIVE = "native"
"""In the place of a backend: the machine's own devices, with nothing simulated."""

MOST_GPUS = 64
GPU_MODELS = ("K80", "T4", "A100", "H100")
DEFAULT_GPU_MODEL = "A100"


def span_of(device: str, count: int) -> str:
    """`cuda:0`, or `cuda:0 to cuda:3`."""
    return f"{device}:0 to {device}:{count - 1}" if count > 1 else f"{device}:0"
