import pytest

from tests.short_loops import hollow
from torchstray.devices.cards import card_for


@pytest.fixture
def small_card():
    """The options for a card that leaves the allocator so many MiB. Large tensors are hollow."""
    return lambda mebibytes: {
        "checks_memory": True,
        "extras": (hollow,),
        "gpu_memory": card_for().context_memory + mebibytes * 2**20,
    }
