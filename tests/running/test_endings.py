"""However a program ends, its files are whole and the report is given. Each test runs the real command."""

import gzip
import json
import os
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest
import torch

# It imports torch once, and forks a `torchstray` process for each line of its input.
SERVER = """
import json, os, runpy, signal, sys
import torch._dynamo, torchstray.running, torchstray.mend.automatic
from torchstray.running import open_files
for line in sys.stdin:
    folder, arguments = json.loads(line)
    if not (pid := os.fork()):
        os.chdir(folder)
        os.setsid()
        signal.alarm(100)
        open_files._first_pid = os.getpid()
        for descriptor, name in (1, "stdout"), (2, "stderr"):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
        sys.argv[1:] = arguments
        runpy.run_module("torchstray", run_name="__main__")
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""
PRELUDE = """\
import atexit, os, signal, subprocess, sys, threading, time, torch
model = torch.nn.Linear(4, 1).cuda()
optimizer = torch.optim.SGD(model.parameters())
def train():
    for _ in range(50):
        optimizer.step()
def save():
    torch.save(model.state_dict(), "best.pt")
"""
MISMATCH = "model(torch.ones(4))\n"


@pytest.fixture(scope="module")
def server(fault_log):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER], env=environment, **pipes) as process:
        yield process


@pytest.fixture
def command(server, tmp_path, monkeypatch):
    """Runs a program in a folder that has a `best.pt`, and gives its status, output and report."""
    monkeypatch.chdir(tmp_path)
    Path("best.pt").write_text("earlier")

    def command(source, *flags):
        Path("train.py").write_text(PRELUDE + textwrap.dedent(source))
        arguments = ["run", "--format=json", "--output=report.json", *flags, "train.py"]
        print(json.dumps([str(tmp_path), arguments]), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        assert Path("report.json").exists(), Path("stderr").read_text()
        return status, Path("stdout").read_text(), json.loads(Path("report.json").read_text())

    return command


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    if status.exists():
        return ") Z " not in status.read_text()
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 4),
    reason="this Python's `inspect` keeps the program's classes alive",
)
def test_a_program_that_finishes_gets_pythons_own_shutdown(command):
    status, stdout, report = command("""
        from concurrent.futures import ThreadPoolExecutor
        class Net(torch.nn.Linear):
            def __del__(self):
                print("freed", self.weight.device)
        net = Net(2, 2).cuda()
        atexit.register(lambda: (torch.save(net, "whole.pt"), print("saved", sys.path[0] == os.getcwd())))
        atexit.register(lambda: model(torch.ones(4)))
        threading.Thread(target=lambda: (threading.main_thread().join(), print("joined"))).start()
        ThreadPoolExecutor().submit(lambda: (time.sleep(0.1), print("executed")))
        log = open("log.txt", "w")
        log.write("line")
    """)
    assert stdout == "executed\njoined\nsaved True\nfreed cuda:0\n"
    assert (status, report["complete"], len(report["findings"])) == (1, True, 1)
    assert zipfile.ZipFile("whole.pt").testzip() is None
    assert Path("log.txt").read_text() == "line"


@pytest.mark.parametrize(
    "source",
    [
        """
        atexit.register(save)
        threading.Thread(target=threading.Event().wait).start()
        while True:
            try:
                train()
            except BaseException:
                save()
            finally:
                save()
        """,
        """
        thread = threading.Thread(target=train)
        thread.start()
        thread.join(0.2)
        while not os.path.exists("report.json"):
            time.sleep(0.001)
        save()
        """,
    ],
    ids=["handlers", "thread"],
)
def test_the_step_limit_always_ends_the_run_and_replaces_no_file(command, source):
    status, _, report = command(source, "--steps=2")
    assert (status, report["complete"], Path("best.pt").read_text()) == (0, False, "earlier")
    assert report["summary"].startswith("Ran 2 optimizer steps")


def test_the_step_limit_flushes_files_and_ends_children(command):
    status, stdout, _ = command(
        """
        import gzip, tempfile
        scratch = tempfile.TemporaryDirectory(dir=".")
        log, packed = open("log.txt", "w"), gzip.open("log.gz", "wt")
        log.write("once")
        packed.write("packed")
        batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1, multiprocessing_context="fork"))
        sleeper = subprocess.Popen(["sleep", "100"])
        print(sleeper.pid, batches._workers[0].pid)
        train()
        """,
        "--steps=2",
    )
    assert (status, Path("log.txt").read_text()) == (0, "once")
    assert gzip.decompress(Path("log.gz").read_bytes()) == b"packed"
    assert [is_running(int(pid)) for pid in stdout.split()] == [False, False]
    assert not list(Path().glob("tmp*"))


def test_the_step_limit_waits_for_a_checkpoint_that_another_thread_is_writing(command):
    command(
        """
        started = threading.Event()
        class Slow:
            def __reduce__(self):
                started.set()
                time.sleep(1)
                return str, ("whole",)
        threading.Thread(target=torch.save, args=(Slow(), "best.pt")).start()
        started.wait()
        train()
        """,
        "--steps=1",
    )
    assert torch.load("best.pt", weights_only=False) == "whole"


def test_the_step_limit_in_a_child_runs_no_handler_of_either_process(command):
    status, _, report = command(
        """
        def work(rank):
            signal.signal(signal.SIGTERM, lambda *_: save())
            log = open(f"{rank}.txt", "w")
            log.write("line")
            try:
                train()
            finally:
                save()
        try:
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
        finally:
            save()
        """,
        "--steps=2",
    )
    assert (status, report["complete"], Path("best.pt").read_text()) == (0, False, "earlier")
    assert [Path(f"{rank}.txt").read_text() for rank in (0, 1)] == ["line", "line"]
    assert report["summary"].startswith("Ran 4 optimizer steps")


@pytest.mark.parametrize(
    ("ending", "status", "printed"),
    [
        ("os._exit(0)", 1, ""),
        ("os.execvp('echo', ['echo', 'replaced'])", 1, "replaced\n"),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", 143, ""),
        (
            """
            def handle(number, frame):
                print(previous == signal.SIG_DFL)
                signal.signal(number, previous)
                signal.raise_signal(number)
            previous = signal.signal(signal.SIGTERM, handle)
            signal.raise_signal(signal.SIGTERM)
            """,
            143,
            "True\n",
        ),
    ],
    ids=["_exit", "exec", "SIGTERM", "own handler"],
)
def test_a_sudden_ending_gives_the_report_so_far(command, ending, status, printed):
    result = command(f"{MISMATCH}{textwrap.dedent(ending)}\nprint('went on')")
    assert result[:2] == (status, printed)
    assert (result[2]["complete"], len(result[2]["findings"])) == (False, 1)


def test_an_error_that_the_program_turns_into_an_exit_is_named(command):
    status, _, report = command("try: torch.distributed.init_process_group()\nexcept ValueError: sys.exit(3)")
    assert status == 3
    assert any("ended with ValueError" in each and "expects torchrun" in each for each in report["caveats"])


def test_a_fork_of_the_program_gives_no_second_report(command):
    status, stdout, _ = command("""
        for leave in (sys.exit, os._exit, lambda _: signal.raise_signal(signal.SIGTERM)):
            if not (pid := os.fork()):
                leave(3)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    """)
    assert (status, stdout.split()) == (0, ["3", "3", "-15"])
    assert Path("stderr").read_text().count("Wrote the report") == 1
