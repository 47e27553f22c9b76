"""`run --device native`: the machine's own devices, in the place of a simulation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from torchstray.analysis.history import Values, history_of
from torchstray.analysis.stack import Phase, user_location
from torchstray.compat.hooks import around_moves
from torchstray.compat.internals import RUN_BACKWARD
from torchstray.compat.modules import own_parameters
from torchstray.compat.patching import Patch, patched
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.placement import tensors_in
from torchstray.diagnose.diagnosis import Diagnosis
from torchstray.state.tags import device_of


class Hardware:
    """Tells its observers of each backward pass. It intercepts no other call, so those run at full speed."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.observers = list(diagnosis.observers)
        self.caveats: list[str] = []
        self.operations = 0
        """Of the one sort that it sees: backward passes."""
        self._provenance_tracker = diagnosis.provenance_tracker
        self._devices: dict[str, None] = {}
        self._exit = ExitStack()

    def account(self, passes: int, spread: str) -> str:
        """`passes` counts those of child processes too, and `spread` says so."""
        place = f" on {', '.join(self._devices)}" if self._devices and not spread else ""
        return f"{passes:,} backward pass{'' if passes == 1 else 'es'}{spread}{place}, with nothing simulated"

    def __enter__(self) -> Self:
        with ExitStack() as entry:
            entry.enter_context(patched([self._backward_patch(), around_moves(_keeping_births)]))
            entry.enter_context(register_module_parameter_registration_hook(self._on_parameter))
            self._exit = entry.pop_all()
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
        with disable_torch_function():
            for observer in self.observers:
                observer.on_backward(roots)

    def _on_parameter(self, _module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        """Only a layer that is built during a call is sure to have initial values: nothing can load it."""
        birth = self._provenance_tracker.record_creation("empty", user_location())
        if birth.phase is Phase.CONSTRUCTING_IN_FORWARD:
            history = history_of(parameter)
            history.creations, history.values = (birth,), Values.INITIAL


@contextmanager
def _keeping_births(model: nn.Module, /, *_args: object, **_kwargs: object) -> Iterator[None]:
    """A history hangs on a tensor's memory, and a move gives the tensor new memory."""
    before = {name: history_of(each) for name, each in own_parameters(model).items() if each is not None}
    yield
    for name, old in before.items():
        if old.creations and (parameter := own_parameters(model).get(name)) is not None:
            new = history_of(parameter)
            new.creations, new.values = old.creations, old.values
