"""`torchstray.simulate`: a simulated device whose errors explain themselves."""

from contextlib import ExitStack

from torchstray.compat.processes import at_process_end
from torchstray.device_names import DEVICES_WITH_CARDS
from torchstray.devices import machine as machines
from torchstray.devices.cards import card_for
from torchstray.devices.cuda.memory.tracking import tracker_of
from torchstray.devices.simulation import Simulation, active
from torchstray.diagnose.diagnosis import Diagnosis
from torchstray.diagnose.subprocesses import inherited


class simulate:  # noqa: N801 - It is used like a function, as `torch.no_grad` is.
    """Behave as if the machine had `gpus` accelerators of the kind `device`: "cuda", "mps" or "xla".

    Values are those of a CPU run. A mix of devices raises what the real device raises, with a note that names
    the cause. Leaving the block restores torch, and the same object can be entered again.
    Python processes that are started inside the block simulate the same machine.
    With a `gpu_model` such as "T4", what that card has no room for raises `torch.OutOfMemoryError`.

    >>> with torchstray.simulate("cuda"):
    ...     torch.ones(2, device="cuda") + torch.ones(2)
    Traceback (most recent call last):
    RuntimeError: Expected all tensors to be on the same device, ...
    """

    def __init__(self, device: str = "cuda", gpus: int = 1, gpu_model: str | None = None) -> None:
        if gpu_model is not None and device not in DEVICES_WITH_CARDS:
            raise ValueError(f"gpu_model describes a CUDA card, and the device is {device!r}.")
        self._gpu_model = gpu_model
        self._simulation = Simulation(
            device, gpus=gpus, card=None if gpu_model is None else card_for(gpu_model), heeds_gpu_list=True
        )
        self._entries: list[ExitStack] = []

    def __enter__(self) -> None:
        _make_way_for(self._simulation)
        diagnosis = Diagnosis()
        with ExitStack() as entry:
            self._simulation.observers = diagnosis.observers
            entry.enter_context(self._simulation)
            entry.enter_context(diagnosis.installed())
            entry.enter_context(
                inherited(_join, self._simulation.device, self._simulation.gpus, self._gpu_model)
            )
            if self._gpu_model is not None:
                assert machines.running is not None
                tracker_of(machines.running, from_zero=not machines.running.operations)
            self._entries.append(entry.pop_all())

    def __exit__(self, *_exception: object) -> None:
        self._entries.pop().close()


class _Inheritance(ExitStack):
    """Ends the simulation that this process has from its parent."""

    simulation: Simulation | None = None


def _make_way_for(own: Simulation) -> None:
    """A child may choose another machine, as a pytest-xdist worker does for a marked test."""
    if machines.running is not None and (current := active()) is not None:
        inheritance = machines.running.part(_Inheritance)
        if current is inheritance.simulation and (current.device, current.gpus) != (own.device, own.gpus):
            inheritance.close()


def _join(device: str, gpus: int, gpu_model: str | None) -> ExitStack:
    """Simulate for the rest of a child process's life."""
    with ExitStack() as entry:
        entry.enter_context(simulate(device, gpus, gpu_model))
        assert machines.running is not None
        inheritance = machines.running.part(_Inheritance)
        inheritance.simulation = active()
        inheritance.push(entry.pop_all())
    at_process_end(inheritance.close)
    return inheritance
