"""The everyday functions of `torch_xla`, for one process with one device that computes at once."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import torch
from torch import Tensor, nn

from torchstray.devices import machine as machines
from torchstray.devices.generators import OwnGenerators, draw_from_own_generator
from torchstray.devices.xla.nested import map_tensors


class _Step:
    """What the program has put off until the end of the current step."""

    def __init__(self) -> None:
        self.closures: list[tuple[Callable[..., object], tuple[Any, ...]]] = []


def _machine() -> machines.Machine:
    if machines.running is None or machines.running.backend.name != "xla":
        raise RuntimeError('This torch_xla is torchstray\'s stand-in, and its simulation of "xla" has ended.')
    return machines.running


def device(index: int | None = None) -> torch.device:
    return _machine().resolve("xla" if index is None else index)


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    return device(n)


def devices() -> list[torch.device]:
    return list(_machine().devices)


def device_count() -> int:
    return len(_machine().devices)


def get_xla_supported_devices(max_devices: int | None = None) -> list[str]:
    return [str(each) for each in devices()[:max_devices]]


def is_xla_tensor(tensor: Tensor) -> bool:
    return tensor.device.type == "xla"


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    step = _machine().part(_Step)
    closures, step.closures = step.closures, []
    for closure, args in closures:
        closure(*args)


def add_step_closure(
    closure: Callable[..., object], args: tuple[Any, ...] = (), run_async: bool = False
) -> None:
    _machine().part(_Step).closures.append((closure, args))


@contextmanager
def step() -> Iterator[None]:
    sync()
    try:
        yield
    finally:
        sync()


def compile_step(f: Callable[..., Any] | None = None, *args: Any, **options: Any) -> Any:
    """`torch_xla.compile` is a decorator or a context manager."""
    return step() if f is None else step()(f)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: dict[str, Any] | None = None,
    groups: object = None,
    pin_layout: bool = True,
) -> Any:
    loss = optimizer.step(**optimizer_args or {})
    if barrier:
        sync()
    return loss


def fetch_gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Private in torch_xla, but accelerate calls it at every step."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def manual_seed(seed: int, device: str | None = None) -> None:
    """It seeds the device, and leaves the CPU's generator alone."""
    machine = _machine()
    machine.part(OwnGenerators)[machine.resolve(device or "xla")] = torch.Generator().manual_seed(seed)
    machine.wrap_calls(draw_from_own_generator)


def get_rng_state(device: str | None = None) -> int:
    """XLA's state is a seed."""
    machine = _machine()
    generator = machine.part(OwnGenerators).get(machine.resolve(device or "xla"), torch.default_generator)
    return generator.initial_seed()


def get_memory_info(device: object = None) -> dict[str, int]:
    _machine().add_caveat("XLA's memory is not simulated, so `get_memory_info` gave made-up figures.")
    return {"bytes_used": 0, "bytes_limit": 16 * 2**30, "peak_bytes_used": 0}


def metrics_report(counter_names: object = None, metric_names: object = None) -> str:
    return "torchstray's stand-in for torch_xla keeps no metrics.\n"


def master_print(*args: object, fd: TextIO | None = None, local: bool = False, flush: bool = False) -> None:
    print(*args, file=fd or sys.stdout, flush=flush)


def save(data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False) -> None:
    torch.save(_on_cpu(data), file_or_path)


def send_cpu_data_to_device(datas: Any, device: torch.device | str, input_sharding: object = None) -> Any:
    return _on(device, [datas] if isinstance(datas, Tensor) else datas)


def all_reduce(reduce_type: str, inputs: Tensor | list[Tensor], *args: Any, **options: Any) -> Any:
    return inputs.clone() if isinstance(inputs, Tensor) else inputs


def all_gather(
    value: Tensor, dim: int = 0, groups: object = None, output: Tensor | None = None, **options: Any
) -> Tensor:
    return value.clone() if output is None else output.copy_(value)


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    return reduce_fn([_on_cpu(data)])


def rendezvous(tag: str, payload: bytes = b"", replicas: object = ()) -> list[bytes]:
    return [payload]


def launch(fn: Callable[..., object], args: Iterable[Any] = (), *others: Any, **options: Any) -> None:
    _machine().add_caveat("torch_xla's processes ran as one, with ordinal 0.")
    fn(0, *args)


def spawn(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int | None = None,
    *others: Any,
    **options: Any,
) -> None:
    if nprocs not in (None, 1):
        raise ValueError(f"Unsupported nprocs ({nprocs}). Please use nprocs=1 or None (default).")
    launch(fn, args)


class RateTracker:
    """Items per second, with no smoothing."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._started = time.perf_counter()
        self._items = 0.0

    def add(self, count: float) -> None:
        self._items += count

    def global_rate(self) -> float:
        return self._items / max(time.perf_counter() - self._started, 1e-9)

    rate = global_rate


class MpDeviceLoader:
    """Moves each batch to the device, and ends a step after each."""

    def __init__(self, loader: Any, device: torch.device | str, **options: Any) -> None:
        self._loader = loader
        self._device = device

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            yield _on(self._device, batch)
            sync()


class ParallelLoader:
    def __init__(self, loader: Any, devices: object, *args: Any, **options: Any) -> None:
        self._loader = loader

    def per_device_loader(self, device: torch.device | str) -> "_PerDeviceLoader":
        return _PerDeviceLoader(self._loader, device)

    def close(self) -> None:
        """There is no background thread to stop."""


class _PerDeviceLoader:
    """One pass, which `next` can drive."""

    def __init__(self, loader: Any, device: torch.device | str) -> None:
        self._loader = loader
        self._batches = iter(MpDeviceLoader(loader, device))

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._batches)


class MpModelWrapper:
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def to(self, device: torch.device | str) -> nn.Module:
        self._model.to(device)
        return self._model


class MpSerialExecutor:
    def run(self, fn: Callable[[], Any]) -> Any:
        return fn()


def _on(device: torch.device | str, data: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), data)


def _on_cpu(data: Any) -> Any:
    return map_tensors(Tensor.cpu, data)
