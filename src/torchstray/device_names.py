"""What can be simulated, for the entry points that must say so before torch is imported."""

BACKENDS = {
    "cuda": "torchstray.devices.cuda",
    "xla": "torchstray.devices.xla.device",
    "mps": "torchstray.devices.mps",
}
"""The registry: each device's name, and the module whose `BACKEND` describes it."""
DEFAULT_DEVICE = "cuda"
DEVICES_WITH_CARDS = ("cuda",)
"""Those that take a `--gpu-model`."""
SINGLE_DEVICES = ("mps",)
"""Those of which a machine has only one."""
TORCHRUN_DEVICES = ("cuda",)
"""Those for which `torchrun` starts one rank on each."""
NATIVE = "native"
"""In the place of a backend: the machine's own devices, with nothing simulated."""

MOST_GPUS = 64
GPU_MODELS = (
    *("K80", "T4", "L4", "A10", "L40S", "A100-40GB", "A100", "H100", "H200"),
    *("RTX-3060", "RTX-3090", "RTX-4090"),
)
DEFAULT_GPU_MODEL = "A100"


def gpu_model_named(spelling: str) -> str:
    """The one of `GPU_MODELS` that a user means by "t4", "RTX 4090", "4090" or "A100-80GB"."""
    by_key = {_key_of(model): model for model in GPU_MODELS} | {"A10080GB": "A100", "A10G": "A10"}
    if not isinstance(spelling, str) or _key_of(spelling) not in by_key:
        raise ValueError(f"There is no card {spelling!r}. Choose from: {', '.join(GPU_MODELS)}.")
    return by_key[_key_of(spelling)]


def _key_of(spelling: str) -> str:
    return "".join(filter(str.isalnum, spelling.upper())).removeprefix("RTX")


def check_count(device: str, gpus: object) -> None:
    if type(gpus) is not int or not 1 <= gpus <= MOST_GPUS:
        raise ValueError(f"gpus must be a whole number from 1 to {MOST_GPUS}, not {gpus!r}.")
    if gpus > 1 and device in SINGLE_DEVICES:
        raise ValueError(f"A machine has only one {device} device, so gpus cannot be {gpus}.")


def how_to_simulate(device: str) -> str:
    """For a program that asks for another device than the simulated one."""
    return f'To simulate {device}, pass `--device {device}` or call `torchstray.simulate("{device}")`.'


def span_of(device: str, count: int) -> str:
    """`cuda:0`, or `cuda:0 to cuda:3`."""
    return f"{device}:0 to {device}:{count - 1}" if count > 1 else f"{device}:0"
