"""Finds the program's steps, so that its set-up can be told from its steady state.

A step ends with a step of an optimizer or, in a program that has none, with a call of its top model. From the
end of the first to the end of the last, every line of the loop has run equally often.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from torchstray.compat.kernels import CALL_MODULE
from torchstray.compat.modules import parameters_below
from torchstray.compat.patching import Patch
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.backend import Function
from torchstray.devices.machine import Machine
from torchstray.devices.placement import tensors_in
from torchstray.devices.replacing import around_internal
from torchstray.profiling.kernels import Kernels
from torchstray.profiling.line_costs import LineCosts
from torchstray.profiling.operators import shape_of
from torchstray.profiling.roofline import duration_of
from torchstray.profiling.totals import TotalsByLine, total_of

_MOST_MODELS = 64


@dataclass
class StepCounter:
    """Counts one thing that may be the program's step: the optimizer's steps, or the calls of one model."""

    unit: str
    steps: int = 0
    start: TotalsByLine = field(default_factory=dict)
    """The totals when the steady state began."""
    end: TotalsByLine = field(default_factory=dict)
    """The totals at the end of the latest step."""

    @property
    def steady_steps(self) -> int:
        return max(self.steps - 1, 1)


@dataclass
class _Model:
    counter: StepCounter
    seconds: float = 0
    """The estimated time inside its calls. The top model has the most, which tells it from a loss module."""
    batch: int | None = None


class _ThreadState(threading.local):
    module: int | None = None


class Steps:
    def __init__(self, line_costs: LineCosts, kernels: Kernels) -> None:
        self.count = 0
        """The steps of optimizers and the calls of models so far, all together."""
        self._line_costs = line_costs
        self._kernels = kernels
        self._optimizer = StepCounter("step")
        self._models: dict[tuple[int, str], _Model] = {}
        self._thread = _ThreadState()
        self._outermost = threading.Lock()

    def patches(self) -> Iterator[Patch]:
        yield around_internal(CALL_MODULE, self._call_module)

    def count_optimizer_step(self) -> None:
        self._end_step(self._optimizer)

    @property
    def running_module(self) -> int | None:
        """The id of the innermost module that this thread is calling."""
        return self._thread.module

    @property
    def batch(self) -> int | None:
        """The largest first dimension that the top model's input has had."""
        model = self._top_model()
        return model.batch if model else None

    def counter(self) -> StepCounter:
        """The optimizer's, else the top model's, else one that takes the whole run for a step."""
        model = self._top_model()
        if self._optimizer.steps:
            return self._optimizer
        return model.counter if model else StepCounter("run", end=self._line_costs.so_far())

    def _top_model(self) -> _Model | None:
        models = (model for model in self._models.values() if model.seconds and model.counter.steps)
        return max(models, key=lambda model: model.seconds, default=None)

    def _end_step(self, counter: StepCounter) -> None:
        self.count += 1
        counter.steps += 1
        if counter.steps == 2:
            counter.start = counter.end
        counter.end = self._line_costs.so_far()

    def _call_module(
        self, _: Machine, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        # A lock and not the thread's own state, since DataParallel calls its replicas in other threads.
        is_outermost = self._outermost.acquire(blocking=False)
        previous, self._thread.module = self._thread.module, id(module)
        try:
            if is_outermost:
                model = self._model_for(module, (*args, *kwargs.values()))
                return self._call_model(model, lambda: original(module, *args, **kwargs))
            return original(module, *args, **kwargs)
        finally:
            self._thread.module = previous
            if is_outermost:
                self._outermost.release()

    def _call_model(self, model: _Model, call: Callable[[], Any]) -> Any:
        before = self._line_costs.so_far()
        if not self.count:
            self._optimizer.start = before
        if not model.counter.steps:
            model.counter.start = before
        result = call()
        self._end_step(model.counter)
        model.seconds += duration_of(total_of(model.counter.end).minus(total_of(before)))
        return result

    def _model_for(self, module: nn.Module, inputs: tuple[Any, ...]) -> _Model:
        key = id(module), type(module).__name__
        with disable_torch_function():
            if key not in self._models:
                if len(self._models) >= _MOST_MODELS:  # Some loops make a new loss module in each step.
                    del self._models[min(self._models, key=lambda other: self._models[other].seconds)]
                self._models[key] = _Model(StepCounter(f"call of {key[1]}"))
                weights = (each for each in parameters_below(module) if not nn.parameter.is_lazy(each))
                self._kernels.weights.update(map(shape_of, weights))
            model = self._models[key]
            sizes = (tensor.size(0) for tensor in tensors_in(inputs) if tensor.dim() > 1)
            model.batch = max(model.batch or 0, next(sizes, 0)) or None
        return model
