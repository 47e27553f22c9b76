import pytest

from torchstray.devices.events import Observer
from torchstray.devices.simulation import Simulation


class Recorder(Observer):
    """Keeps what events say, and none of their tensors."""

    def __init__(self):
        self.mismatches, self.transfers, self.host_results, self.backwards = [], [], [], []

    def on_mismatch(self, mismatch):
        misplaced = [str(operand.device) for operand in mismatch.misplaced]
        self.mismatches.append((mismatch.operation, misplaced, str(mismatch.device)))

    def on_transfer(self, transfer):
        self.transfers.append((str(transfer.source.device), str(transfer.result.device)))

    def on_host_result(self, operation, inputs, outputs):
        self.host_results.append((operation, len(inputs), len(outputs)))

    def on_backward(self, roots):
        self.backwards.append(len(roots))


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def gpu(recorder):
    with Simulation("cuda", observers=[recorder]) as simulation:
        yield simulation


@pytest.fixture
def two_gpus(recorder):
    with Simulation("cuda", gpus=2, observers=[recorder]) as simulation:
        yield simulation


@pytest.fixture
def lenient(gpu):
    gpu.continue_on_mismatch = True
    return gpu
