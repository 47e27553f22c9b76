from contextlib import contextmanager

import pytest

from torchstray.devices.cards import card_for
from torchstray.devices.hollow import hollow_tensors


@contextmanager
def hollow():
    with hollow_tensors():
        yield ()


@pytest.fixture
def small_card():
    """The options for a card that leaves the allocator so many MiB. Large tensors are hollow."""
    return lambda mebibytes: {
        "checks_memory": True,
        "extras": (hollow,),
        "gpu_memory": card_for().context_memory + mebibytes * 2**20,
    }
