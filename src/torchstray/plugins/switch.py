"""A simulation that lasts until it is changed, for hosts that have no `with` block to offer."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torchstray.device_names import span_of

if TYPE_CHECKING:
    from torchstray.devices.simulation import Simulation


@dataclass(frozen=True)
class Setting:
    """The arguments of `torchstray.simulate`."""

    device: str = "cuda"
    gpus: int = 1

    def __str__(self) -> str:
        return span_of(self.device, self.gpus)


class Switch:
    """It imports torch when it is first turned on."""

    def __init__(self) -> None:
        self.setting: Setting | None = None
        self._simulation: Simulation | None = None
        self._exit = ExitStack()
        self._operations = 0
        self._caveats: list[str] = []

    def turn_to(self, setting: Setting | None) -> None:
        """None is off. A setting that is not valid raises ValueError, and changes nothing."""
        if setting == self.setting:
            return
        if setting is None:
            self._operations, self._caveats = self.account()
            self.setting = self._simulation = None
            self._exit.close()
            return
        from torchstray.devices.gpu_list import gpu_list_disregarded
        from torchstray.devices.simulation import active
        from torchstray.diagnose.simulating import simulate

        simulated = simulate(setting.device, setting.gpus)
        self.turn_to(None)
        self._exit.enter_context(gpu_list_disregarded())
        self._exit.enter_context(simulated)
        self.setting, self._simulation = setting, active()

    def account(self) -> tuple[int, list[str]]:
        """How many calls have run on simulated devices, and what ran differently from real hardware."""
        running = self._simulation
        operations, caveats = (running.operations, running.caveats) if running else (0, [])
        return self._operations + operations, list(dict.fromkeys([*self._caveats, *caveats]))

    def count(self, operations: int, caveats: list[str]) -> None:
        """Add the account of another process."""
        self._operations += operations
        self._caveats += caveats
