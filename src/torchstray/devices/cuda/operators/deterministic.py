"""Functions whose Python code takes another path for a CUDA tensor in deterministic mode."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from torchstray.compat.function_modes import switched_on, without_dispatch
from torchstray.compat.operators import is_deterministic_mode_on
from torchstray.devices.mode import MODE
from torchstray.devices.operator_hook import OperatorHook, ProgramCall, Stage


class DeterministicForms(OperatorHook):
    """Runs their Python code with the simulated device visible, so that it takes the path meant for CUDA.

    The other path calls a kernel that CUDA refuses in deterministic mode.
    """

    stage = Stage.CHECK
    functions = frozenset({F.max_pool3d_with_indices, F.interpolate})

    def wants(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return is_deterministic_mode_on() and not (func is F.interpolate and args[0].is_floating_point())

    def wants_backward(self, roots: Sequence[Tensor]) -> bool:
        return False

    def run_call(self, call: ProgramCall, proceed: Callable[[], Any]) -> Any:
        with switched_on(MODE):
            return without_dispatch(call.func)(*call.args, **call.kwargs)
