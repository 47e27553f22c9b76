import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from torchstray.devices.simulation import Simulation

needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")


def test_threads_join_and_have_their_own_current_device():
    with ThreadPoolExecutor(1) as pool:
        with Simulation(gpus=2):
            torch.cuda.set_device(1)
            assert pool.submit(lambda: str(torch.ones(1).cuda().device)).result() == "cuda:0"
        assert pool.submit(lambda: torch.ones(1).device.type).result() == "cpu"


def load(dataset, **options):
    return next(iter(DataLoader(dataset, 2, num_workers=1, multiprocessing_context="fork", **options)))


@needs_fork
def test_workers_and_pinning(gpu):
    torch.cuda.init()
    (batch,) = load(TensorDataset(torch.arange(4)), pin_memory=True)
    assert (batch.is_pinned(), batch.is_cuda, batch.tolist()) == (True, False, [0, 1])


@needs_fork
def test_a_forked_worker_cannot_use_the_gpu(gpu):
    with pytest.raises(RuntimeError, match="initialization error"):
        load(TensorDataset(torch.arange(4).cuda()))
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        load([1, 2], collate_fn=lambda items: torch.tensor(items).cuda())
