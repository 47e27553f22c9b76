import pytest

from torchstray.devices.hollow import hollow_tensors


@pytest.fixture(autouse=True)
def reads(gpu):
    with hollow_tensors() as reads:
        yield reads
