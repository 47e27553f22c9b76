import pytest

from torchstray.devices.events import Observer
from torchstray.devices.simulation import Simulation


class Mismatches(Observer, list):
    def on_mismatch(self, mismatch):
        self.append(mismatch)


@pytest.fixture
def mismatches():
    """Two simulated GPUs that carry on past each mismatch, and the list of those."""
    seen = Mismatches()
    with Simulation("cuda", gpus=2, observers=[seen], continue_on_mismatch=True):
        yield seen
