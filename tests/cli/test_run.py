import json
import os
import pty
import signal
import subprocess
import sys
import termios
from functools import partial

import pytest
from click.testing import CliRunner

from torchstray.cli import main

STRAY = "import torch\nx = torch.ones(2)\ntorch.ones(2).cuda() + x\n"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "train.py"


def test_the_streams_are_the_programs_and_the_report_goes_to_stderr(script):
    script.write_text(f"{STRAY}print(input().upper(), __import__('sys').argv)")
    command = [sys.executable, "-m", "torchstray", "run", "train.py", "--help"]
    done = subprocess.run(command, input="hello", capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (1, "HELLO ['train.py', '--help']\n")
    assert done.stderr.startswith("error[device-mismatch]: `x` is on cpu")


@pytest.mark.parametrize(
    ("source", "status", "count"),
    [
        (STRAY, 1, 1),
        (STRAY.replace("ones(2)\n", "ones(2)  # torchstray: ignore[device-mismatch]\n", 1), 0, 0),
        (f"{STRAY}import os; os.chdir('..'); raise SystemExit(7)", 7, 1),
    ],
)
def test_the_exit_status_and_the_output_file(script, source, status, count):
    script.write_text(source)
    result = CliRunner().invoke(main, ["run", "--format", "json", "--output", "report.json", "train.py"])
    assert result.exit_code == status
    assert len(json.loads(script.with_name("report.json").read_text())["findings"]) == count


@pytest.mark.parametrize(("later", "entries"), [("raise OSError('no data')", 1), ("import torch", 0)])
def test_only_a_program_that_ends_well_takes_entries_off_the_baseline(script, later, entries):
    words = ["run", "--baseline", "known.json", "--write-baseline", "train.py"]
    for source in (STRAY, f"{later}; torch.ones(1).cuda()"):
        script.write_text(source)
        CliRunner().invoke(main, words)
    assert len(json.loads(script.with_name("known.json").read_text())["entries"]) == entries


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["missing.py"], "missing.py"),
        (["--device", "tpu", "train.py"], "'tpu'"),
        (["--stpes", "3", "train.py"], "--stpes"),
        (["--steps", "0", "train.py"], "--steps"),
    ],
)
def test_wrong_usage_is_named(script, words, named):
    result = CliRunner().invoke(main, ["run", *words])
    assert result.exit_code == 2
    assert named in result.output


def test_help_says_that_the_program_really_runs():
    assert "really runs" in CliRunner().invoke(main, ["run", "--help"]).output


def test_a_terminal_shows_progress_and_ctrl_c_gives_the_report(script):
    script.write_text(f"{STRAY}print('ready')\nimport time\ntime.sleep(120)")
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    command = [sys.executable, "-m", "torchstray", "run", "train.py"]
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
    # A suite that a shell runs in the background ignores Ctrl-C, and so would its children.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stdout=terminal, stderr=terminal, env=environment, preexec_fn=heed
    ) as process:
        os.close(terminal)
        shown = b""
        while b"operations on simulated cuda:0. Ctrl-C" not in shown.partition(b"ready\r\n")[2]:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        while b"1 error." not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert process.returncode == 130
    assert shown.index(b"\x1b[r") < shown.index(b"error[device-mismatch]")
