"""`run --device native`: the machine's own devices, in the place of a simulation."""

from contextlib import ExitStack
from typing import Any, Self

from torch import Tensor, nn

from torchstray.analysis.history import History, Values, history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.stack import Phase, user_location
from torchstray.compat.internals import RUN_BACKWARD
from torchstray.compat.patching import Patch, patched
from torchstray.devices.placement import tensors_in
from torchstray.diagnose.diagnosis import Diagnosis
from torchstray.diagnose.dispatch import Watch
from torchstray.state.tags import device_of


class Hardware(Watch):
    """Tells its observers of each backward pass. It intercepts no other call, so those run at full speed."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._dispatcher = diagnosis.dispatcher
        self.caveats: list[str] = []
        self.operations = 0
        """Of the one sort that it sees: backward passes."""
        self._provenance_tracker = diagnosis.provenance_tracker
        self._devices: dict[str, None] = {}
        self._histories: dict[int, dict[str, History]] = {}
        self._exit = ExitStack()
        diagnosis.dispatcher.add(self)

    def describe(self, passes: int, spread: str) -> str:
        """`passes` counts those of child processes too, and `spread` says so."""
        place = f" on {', '.join(self._devices)}" if self._devices and not spread else ""
        return f"{passes:,} backward pass{'' if passes == 1 else 'es'}{spread}{place}, with nothing simulated"

    def __enter__(self) -> Self:
        self._exit.enter_context(patched([self._backward_patch()]))
        return self

    def __exit__(self, *_exception: object) -> None:
        self._exit.close()

    def _backward_patch(self) -> Patch:
        original = RUN_BACKWARD.value

        def run_backward(roots: Any, /, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("accumulate_grad"):
                self._on_backward(tensors_in(roots))
            return original(roots, *args, **kwargs)

        return Patch(RUN_BACKWARD.owner, RUN_BACKWARD.name, run_backward, RUN_BACKWARD.reason)

    def _on_backward(self, roots: list[Tensor]) -> None:
        self.operations += 1
        self._devices |= dict.fromkeys(str(device_of(root)) for root in roots)
        self._dispatcher.on_backward(roots)

    def on_parameter(self, _module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        """Only a layer that is built during a call is sure to have initial values: nothing can load it."""
        creation = self._provenance_tracker.record_creation("empty", user_location())
        if creation.phase is Phase.CONSTRUCTING_IN_FORWARD:
            history = history_of(parameter)
            history.creations, history.values = (creation,), Values.INITIAL

    def before_move(self, model: nn.Module) -> None:
        """A history hangs on a tensor's memory, and a move gives the tensor new memory."""
        self._histories[id(model)] = _histories_in(model)

    def after_move(self, model: nn.Module, _error: Exception | None) -> None:
        before = self._histories.pop(id(model), {})
        for path, new in _histories_in(model).items():
            if (old := before.get(path)) and old.creations:
                new.creations, new.values = old.creations, old.values


def _histories_in(model: nn.Module) -> dict[str, History]:
    return {reference.path: history_of(reference.value) for reference in ModelIndex(model).registered}
