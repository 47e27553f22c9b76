import gc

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


@pytest.fixture(autouse=True)
def _older_objects_frozen():
    """Counting memory asks the garbage collector, which would go through all that other tests have left."""
    gc.freeze()
    yield
    gc.unfreeze()
