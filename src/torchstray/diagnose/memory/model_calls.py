"""Notes the program's calls of its models, to tell which batch it was that filled a GPU."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchstray.analysis.stack import frames, is_installed, user_location
from torchstray.compat.autograd import is_view
from torchstray.compat.kernels import CALL_MODULE
from torchstray.compat.modules import parameters_below
from torchstray.compat.patching import Patch
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.backend import Function
from torchstray.devices.cuda.memory.gpu import GpuMemory
from torchstray.devices.cuda.memory.tracker import MemoryTracker
from torchstray.devices.machine import Machine
from torchstray.devices.placement import tensors_in
from torchstray.devices.replacing import around_internal
from torchstray.diagnose.containment import contained
from torchstray.report.finding import Location
from torchstray.report.memory import MemoryKind


@dataclass
class ModelCall:
    batch: int
    """The first dimension of its first input."""
    location: Location | None
    files: tuple[str, ...]
    """The user's files that led to it."""
    is_training: bool
    has_needless_graph: bool
    """Whether it recorded a graph for a model in eval mode, and no backward pass followed."""


class ModelCalls:
    def __init__(self, tracker: MemoryTracker) -> None:
        self.has_finished_one = False
        self._tracker = tracker
        self._latest: ModelCall | None = None
        self._peaks: dict[GpuMemory, tuple[int, ModelCall | None]] = {}
        # A lock and not the thread's own state, since DataParallel calls its replicas in other threads.
        self._outermost = threading.Lock()

    def patch(self) -> Patch:
        return around_internal(CALL_MODULE, self._call)

    def note_backward(self) -> None:
        if self._latest is not None:
            self._latest.has_needless_graph = False

    def at_peak(self, gpu: GpuMemory) -> ModelCall | None:
        """The last call that began before the GPU was fullest."""
        peak, call = self._peaks.get(gpu, (0, None))
        return call if peak == gpu.history.peak_allocated else self._latest

    def _call(self, _: Machine, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._outermost.acquire(blocking=False):
            return original(module, *args, **kwargs)
        try:
            with contained("noting a call of a model"), disable_torch_function():
                self._note(module, (*args, *kwargs.values()))
            result = original(module, *args, **kwargs)
            self.has_finished_one = True
            return result
        finally:
            self._outermost.release()

    def _note(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        values = [list(value.values()) if isinstance(value, dict) else value for value in arguments]
        batches = [each for each in tensors_in(values) if each.dim() > 1 and not each.is_nested]
        if not batches or next(iter(parameters_below(module)), None) is None:  # It may be a loss.
            return
        self._peaks = {
            gpu: (gpu.history.peak_allocated, self.at_peak(gpu)) for gpu in self._tracker.gpus.values()
        }
        files = (frame.f_code.co_filename for frame in frames())
        self._latest = ModelCall(
            batches[0].size(0),
            user_location(),
            tuple(dict.fromkeys(file for file in files if not is_installed(file))),
            is_training=torch.is_grad_enabled() and module.training,
            has_needless_graph=torch.is_grad_enabled() and not module.training,
        )
        self._tracker.label(filter(_is_whole_tensor, batches), MemoryKind.ACTIVATIONS)


def _is_whole_tensor(batch: Tensor) -> bool:
    """A batch may be a slice of a whole data set."""
    return type(batch) is Tensor and batch.layout is torch.strided and not is_view(batch)
