"""Notes, as each parameter and layer is registered, whether it is new and what it replaces."""

from torch import nn

from torchstray.analysis.history import Replacement, Values, history_of
from torchstray.analysis.provenance import ProvenanceTracker
from torchstray.analysis.stack import Phase, user_location
from torchstray.compat.modules import own_children, own_parameters, parameters_below
from torchstray.diagnose.dispatch import Watch
from torchstray.state.tags import device_of, site_of


class Registrations(Watch):
    def __init__(self, provenance_tracker: ProvenanceTracker) -> None:
        self._provenance_tracker = provenance_tracker

    def on_parameter(self, module: nn.Module, name: str, new: nn.Parameter) -> None:
        old, history = own_parameters(module).get(name), history_of(new)
        if old is not None and old is not new:
            history.replacement = Replacement(id(old), user_location(), by_move=False)
        elif not history.creations and device_of(new).type not in ("cpu", "meta"):
            # It was made on the device, so no event told of it.
            creation = self._provenance_tracker.record_creation("empty", site_of(new))
            if creation.phase in (Phase.CONSTRUCTING, Phase.CONSTRUCTING_IN_FORWARD):
                history.creations, history.values = (creation,), Values.INITIAL

    def on_child(self, module: nn.Module, name: str, new: nn.Module | None) -> None:
        old = own_children(module).get(name)
        if old is None or new is None or old is new:
            return
        before, after = ({id(weight): weight for weight in parameters_below(each)} for each in (old, new))
        if dropped := [key for key in before if key not in after]:
            replacement = Replacement(dropped[0], user_location(), by_move=False)
            for key in after.keys() - before.keys():
                history_of(after[key]).replacement = replacement
