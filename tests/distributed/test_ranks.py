import os
from pathlib import Path

import pytest
import torch

PROGRAMS = Path(__file__).with_name("programs")
TRAIN = PROGRAMS / "train.py"
TORCHRUN = (
    *("-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
)


def assert_no_rank_is_left(folder):
    for rank in (0, 1):
        process_id = int((folder / f"{rank}.pid").read_text())
        status = Path(f"/proc/{process_id}/stat")
        if not (status.exists() and ") Z " in status.read_text()):  # Dead, and not yet reaped by init.
            with pytest.raises(ProcessLookupError):
                os.kill(process_id, 0)


def test_collectives_give_what_nccl_gives(launch):
    finished = launch.python(PROGRAMS / "collectives.py")
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("held:") == 12


def test_ddp_trains_to_the_weights_of_cpu_and_gloo(launch, tmp_path):
    plain = launch.python(TRAIN, "fork")
    assert plain.returncode == 0, plain.stderr
    expected = torch.load((tmp_path / "weights.pt").rename(tmp_path / "expected.pt"))
    (tmp_path / "rendezvous").unlink(missing_ok=True)

    run = launch.run("--gpus=2", TRAIN, "spawn")

    assert (run.status, run.findings) == (0, [])
    assert "8 optimizer steps" in run.summary
    assert "in 2 processes" in run.summary
    assert run.caveats == ["NCCL's collectives ran on gloo, over the loopback interface."]
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), expected, rtol=0, atol=0)


def test_torchrun_merges_the_findings_of_its_ranks(launch):
    run = launch.run("--gpus=2", *TORCHRUN, TRAIN, "torchrun", "stray", "host-metric", "first-gpu")
    assert run.status == 1
    assert run.blamed == [
        ("unregistered-tensor", "the stray"),
        ("device-mismatch", "the metric"),
        ("device-mismatch", "the offset"),
    ]
    assert run.findings[1]["message"] == "`metric` is on cpu, and NCCL takes only tensors on a GPU"
    assert run.findings[2]["message"] == "`offset` is put on cuda:0, but meets tensors on cuda:1"


def test_strict_stops_two_ranks_on_one_gpu(launch, tmp_path):
    run = launch.run("--gpus=2", "--strict", TRAIN, "fork", "shared-gpu")
    assert run.blamed == [("device-mismatch", "the move")]
    assert run.findings[0]["message"] == "ranks 0 and 1 both give NCCL a tensor on cuda:0"
    assert "Duplicate GPU detected" in run.stderr
    assert "0 optimizer steps" in run.summary
    assert_no_rank_is_left(tmp_path)


def test_steps_and_repair_apply_in_the_ranks_and_stop_the_parent(launch):
    run = launch.run("--gpus=2", "--steps=2", "--repair", TRAIN, "fork", "stray")
    printed = [line for line in run.stdout.splitlines() if not line.startswith("[Gloo]")]
    assert (run.status, printed) == (0, [])
    assert "4 optimizer steps" in run.summary
    assert [(finding["severity"], "was repaired" in finding["message"]) for finding in run.findings] == [
        ("note", True)
    ]


def test_a_dead_rank_leaves_no_orphan(launch, tmp_path):
    run = launch.run("--gpus=2", TRAIN, "again", "death")
    assert run.status == 1
    assert "Ended 1 rank that the program left running." in run.caveats
    assert_no_rank_is_left(tmp_path)


def test_killed_ranks_still_give_their_findings(launch):
    run = launch.run("--gpus=2", TRAIN, "fork", "stray", "killed")
    assert "SIGKILL" in run.stderr
    assert run.blamed == [("unregistered-tensor", "the stray")]


@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_a_limit_of_the_simulator_in_a_child_is_not_the_programs_fault(launch, tmp_path, start):
    (tmp_path / "graphs.py").write_text(
        "import torch\n"
        "def capture(rank): torch.cuda.CUDAGraph()\n"
        f"if __name__ == '__main__': torch.multiprocessing.start_processes(capture, start_method={start!r})\n"
    )
    run = launch.run("graphs.py")
    assert run.status == 2
    assert [caveat.partition(":")[0] for caveat in run.caveats] == [
        "A child process was stopped at graphs.py"
    ]


def test_sharded_training_has_no_finding(launch):
    run = launch.run("--gpus=2", TRAIN, "fork", "sharded")
    assert (run.status, run.findings) == (0, []), run.stderr
