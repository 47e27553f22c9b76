import pytest

from torchstray.dry_run import Job, dry_run
from torchstray.dry_run.ranks import as_rank

JOB = """\
import os, torch, torch.distributed as dist
dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.broadcast_object_list(names := ["run" if dist.get_rank() == 0 else None])
os.makedirs(names[0], exist_ok=True)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4096, 4096).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(1_000_000):
    model(torch.ones(8, 4096, device="cuda:0")).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("source", "gpus", "size"),
    [(JOB, 64, "64"), (JOB, 1, None), ("load(device_map='auto')", 2, None), ("nn.DataParallel(m)", 2, None)],
)
def test_a_script_gets_torchruns_variables_unless_it_drives_every_gpu(source, gpus, size, tmp_path):
    (script := tmp_path / "job.py").write_text(source)
    assert as_rank(Job(str(script), gpus=gpus), 0).get("WORLD_SIZE") == size


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [(), ("torch.distributed.run", "--nproc-per-node=8", "--nnodes=4")])
def test_a_fault_that_rank_0_does_not_have_is_found(launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(JOB)
    target, *args = (*launcher, "job.py")
    report = dry_run(Job(target, tuple(args), is_module=bool(launcher), gpus=8)).report
    assert [error.line for error in report.errors] == [9]
    assert report.complete
    assert report.dry_run.loops
    assert any("rank 1 up to its first step" in caveat for caveat in report.caveats)
