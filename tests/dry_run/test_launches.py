"""`torchstray dry-run` as a whole: its launches, its report and its status. Each launch is a new Python."""

import json
import pickle
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from torchstray.cli import main
from torchstray.dry_run.job import Job, Order
from torchstray.dry_run.journal import Journal, Refused
from torchstray.dry_run.launch import main as launch_main

ROOT = Path(__file__).parents[2]
TRAINING = """
    import os, sys, torch
    model = torch.nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    def train():
        model(torch.ones(4, device="cuda")).sum().backward()
        optimizer.step()
"""


@pytest.fixture
def dry_run(launch, tmp_path):
    def run(source, *flags):
        (tmp_path / "job.py").write_text(textwrap.dedent(TRAINING) + textwrap.dedent(source))
        return launch.python("-m", "torchstray", "dry-run", *flags, "job.py")

    return run


def test_a_job_is_resumed_from_what_it_saved_and_no_file_is_changed(dry_run, tmp_path):
    (tmp_path / "log.txt").write_text("earlier")
    source = """
        if os.path.exists("last.pt"):
            model.bias + torch.load("last.pt", map_location="cpu")
        for step in range(1, 10**6):
            train()
            if step % 10**5 == 0:
                torch.save(model.bias, "last.pt")
        open("log.txt", "w").close()
    """
    finished = dry_run(source, "--format=json", "--output=-")
    report = json.loads(finished.stdout)
    summary = report["dry_run"]
    assert (finished.returncode, report["complete"], len(report["findings"])) == (1, True, 1)
    assert (summary["saved"], Path(summary["resumed_from"]).name) == (True, "last.pt")
    assert [(each["line"], each["total"]) for each in summary["loops"]] == [(11, 999_999)]
    assert [(Path(each["path"]).name, each["kind"]) for each in summary["files"]] == [
        ("last.pt", "created"),
        ("log.txt", "replaced"),
    ]
    assert (tmp_path / "log.txt").read_text() == "earlier"
    assert not (tmp_path / "last.pt").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "can't open file 'missing.py'"),
        (["--whole", "missing.py:3", "job.py"], "there is no file 'missing.py'"),
        (["--device", "xla", "--profile", "job.py"], "needs --device cuda"),
    ],
)
def test_wrong_usage_is_named(arguments, message):
    result = CliRunner().invoke(main, ["dry-run", *arguments])
    assert (result.exit_code, message in result.output) == (2, True), result.output


@pytest.mark.slow
class TestWhoseFault:
    def test_an_error_from_a_cut_goes_away_with_the_whole_loop(self, dry_run):
        finished = dry_run("""
            import time
            results = []
            for each in range(1000):
                results.append(model(torch.ones(4, device="cuda")).detach())
                time.sleep(0.001), sum(range(300_000))
            torch.stack(results).view(1000, 4)
        """)
        assert "with every iteration of the loop at job.py:11" in finished.stderr
        assert (finished.returncode, finished.stderr.splitlines()[-1][:12]) == (0, "No findings.")

    def test_an_error_that_only_the_whole_job_could_settle_ends_incomplete(self, dry_run):
        finished = dry_run("""
            losses = []
            for step in range(10**7):
                losses.append(train())
            losses[5_000_000]
        """)
        assert finished.returncode == 2
        assert "may not happen in the real job" in finished.stderr
        assert "# torchstray: whole" in finished.stderr

    def test_a_branch_that_raises_when_early_is_left_out_and_said_to_be(self, dry_run):
        finished = dry_run("""
            losses = []
            for step in range(1, 10**7):
                losses.append(train())
                if step % 10**6 == 0:
                    losses[-(10**6)]
            print("job finished")
        """)
        assert (finished.returncode, finished.stdout) == (2, "job finished\n")
        assert "that branch was left out" in finished.stderr

    def test_the_test_above_a_failed_check_is_the_first_shortcut_to_go(self, dry_run):
        finished = dry_run("""
            def rate(it):
                if it < 2000:
                    return 0
                assert it >= 2000
            step = 0
            while step < 10**7:
                rate(step), train()
                step += 1
        """)
        assert finished.stderr.count("Launching again") == 1
        assert "without forcing the test at job.py:10" in finished.stderr

    def test_an_error_that_the_program_turns_into_an_exit_is_judged_like_any_other(self, dry_run):
        finished = dry_run("""
            try:
                losses = [train() for step in range(10**7)]
                losses[5_000_000]
            except Exception:
                sys.exit(1)
        """)
        assert finished.returncode == 2
        assert "The IndexError at job.py:11 may not happen in the real job" in finished.stderr

    def test_a_typing_error_in_a_late_branch_keeps_its_traceback(self, dry_run):
        finished = dry_run("""
            for step in range(10**7):
                train()
                if step == 10**6:
                    modle.eval()
        """)
        assert (finished.returncode, "Launching again" in finished.stderr) == (1, False)
        assert "NameError: name 'modle'" in finished.stderr

    def test_a_shape_error_in_the_last_batch_is_the_programs_own(self, dry_run):
        finished = dry_run("""
            for batch in torch.utils.data.DataLoader(range(10**8 + 3), 8):
                train()
                batch.view(2, 4)
        """)
        assert (finished.returncode, "may not happen" in finished.stderr) == (1, False)

    def test_a_job_that_refuses_its_own_output_has_not_failed(self, dry_run):
        finished = dry_run("""
            if os.path.exists("model.pt"):
                sys.exit("Remove model.pt first.")
            train()
            torch.save(model, "model.pt")
        """)
        assert (finished.returncode, "a resume from" in finished.stderr) == (0, False)


@pytest.mark.slow
def test_a_notebook_and_a_module_are_cut(launch, tmp_path):
    cells = [textwrap.dedent(TRAINING), "x = 1\nfor step in range(10**7):\n    train()\n"]
    notebook = {
        "nbformat": 4,
        "metadata": {},
        "cells": [{"cell_type": "code", "source": each} for each in cells],
    }
    (tmp_path / "job.ipynb").write_text(json.dumps(notebook))
    (tmp_path / "job.py").write_text("".join(cells))
    assert "job.ipynb:cell 2:2  for step" in launch.python("-m", "torchstray", "dry-run", "job.ipynb").stderr
    assert "job.py:9  for step" in launch.python("-m", "torchstray", "dry-run", "-m", "job").stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "example", ["same_device", "buffer_alias", "distribution", "cached_constant", "tpu_weights"]
)
def test_the_findings_are_those_of_run(launch, tmp_path, example):
    def findings(command):
        device = "xla" if "tpu" in example else "cuda"
        flags = ("--format=json", "--output=report.json", f"--device={device}")
        finished = launch.python("-m", "torchstray", command, *flags, ROOT / f"examples/{example}.py")
        return finished.returncode, json.loads((tmp_path / "report.json").read_text())["findings"]

    assert findings("dry-run") == findings("run")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_gives_the_report_so_far(dry_run, name):
    finished = dry_run(f"""
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts by ignoring it.
        model(torch.ones(4))
        os.kill(os.getppid(), signal.{name})
        time.sleep(200)
    """)
    assert finished.stderr.splitlines()[-1].startswith("1 error. The run is incomplete.")


def test_no_file_is_changed_if_python_ignores_its_environment(launch, tmp_path):
    (tmp_path / "job.py").write_text("open('log.txt', 'w').close()")
    finished = launch.python("-E", "-m", "torchstray", "dry-run", "job.py")
    assert "log.txt" in finished.stderr
    assert not (tmp_path / "log.txt").exists()


def test_a_launch_that_is_outside_the_overlay_does_not_start_the_program(tmp_path):
    (tmp_path / "job.py").write_text("raise SystemExit('it ran')")
    (tmp_path / "order").write_bytes(pickle.dumps(Order(Job(str(tmp_path / "job.py")), tmp_path)))
    launch_main(str(tmp_path / "order"))
    assert ["cannot protect" in each.reason for each in Journal(tmp_path).entries(Refused)] == [True]
