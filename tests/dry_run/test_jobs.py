"""Whole jobs at full size, each with one late fault. A comment on its line gives the line that mends it."""

import json
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

JOBS = sorted(Path(__file__).with_name("jobs").glob("*.py"))
FAULT = re.compile(r"^( *)\S.*  # mend: (.*)$", re.MULTILINE)


def dry_run(launch, tmp_path, source):
    for library in re.findall(r"^(?:import|from) (lightning|transformers|accelerate|tqdm)", source, re.M):
        pytest.importorskip(library)
    (tmp_path / "job.py").write_text(source)
    finished = launch.python("-m", "torchstray", "dry-run", "--format=json", "--output=report.json", "job.py")
    assert {each.name for each in tmp_path.iterdir()} == {"job.py", "report.json", "stdout", "stderr"}
    report = json.loads((tmp_path / "report.json").read_text())
    return finished, report, [each for each in report["findings"] if each["severity"] != "note"]


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.stem)
def test_the_late_fault_is_blamed(launch, tmp_path, job):
    source = job.read_text()
    line = source.count("\n", 0, FAULT.search(source).start()) + 1
    finished, _, findings = dry_run(launch, tmp_path, source)
    assert [(each["severity"], each["line"]) for each in findings] == [("error", line)], finished.stderr
    assert finished.returncode == 1


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.stem)
def test_the_mended_job_reaches_its_end(launch, tmp_path, job):
    finished, report, findings = dry_run(launch, tmp_path, FAULT.sub(r"\1\2", job.read_text()))
    assert (finished.returncode, findings, report["complete"]) == (0, [], True), finished.stderr
    assert "job finished" in finished.stdout


def test_batches_that_load_slowly_do_not_end_the_trainers_epoch_in_its_first_step(launch, tmp_path):
    source = (
        Path(__file__).with_name("jobs").joinpath("trainer_generates.py").read_text().split("prompt =")[0]
    )
    source = source.replace("        tokens =", "        __import__('time').sleep(0.02)\n        tokens =")
    _, report, _ = dry_run(launch, tmp_path, source.replace("epochs=10", "epochs=1"))
    assert report["complete"]
    assert 7813 in [each["total"] for each in report["dry_run"]["loops"]]
