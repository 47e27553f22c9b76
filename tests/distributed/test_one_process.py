import gc
import socket
import weakref
from pathlib import Path

import pytest
import torch.distributed as dist
from torch import nn

import torchstray
from torchstray.running import Program, RunOptions, run_program

PROGRAM = Path(__file__).with_name("programs") / "one_process.py"


@pytest.mark.parametrize(("arguments", "blamed"), [((), []), (("--forget",), ["hidden"])])
def test_data_parallel_and_a_split_model(capsys, arguments, blamed):
    outcome = run_program(Program(str(PROGRAM), arguments), RunOptions(gpus=2))
    assert capsys.readouterr().out.split() == ["cuda:0", "cuda:1"]
    assert [finding.path for finding in outcome.report.findings] == blamed


def test_a_rendezvous_listens_on_loopback_alone(monkeypatch):
    bound, create_server = [], socket.create_server

    def spy(address):
        server = create_server(address)
        bound.append(server.getsockname())
        return server

    monkeypatch.setattr(socket, "create_server", spy)
    with torchstray.simulate():
        server = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        server.set("key", "value")
        assert dist.TCPStore("localhost", server.port).get("key") == b"value"
    assert bound == [("127.0.0.1", server.port)]


def test_a_group_outlives_the_reducer_that_would_deadlock_in_freeing_it():
    with torchstray.simulate():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        group = weakref.ref(dist.group.WORLD)
        reducer = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).cuda()).reducer
        dist.destroy_process_group()
        gc.collect()
        assert group() is not None
        del reducer
        assert group() is None
