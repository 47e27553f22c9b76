"""Starts one launch of the program in a new Python, and reads what it left."""

import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torchstray.dry_run.job import Job, Order, Plan, UnusableJobError
from torchstray.dry_run.journal import Cut, Ended, Failure, Forced, Journal, Reached, Refused
from torchstray.dry_run.ranks import as_rank
from torchstray.overlay import Overlay
from torchstray.report.report import Report
from torchstray.report.statuses import UNUSABLE

# With `-m`, a file in the working directory could stand in for a module that torch imports.
_START = (
    "import sys; sys.path[0] = sys.argv[1]; from torchstray.dry_run.launch import main; main(sys.argv[2])"
)
_SECONDS_FOR_ANOTHER_RANK = 300
"""It may be waiting for a sign from rank 0, which has ended."""
_PASSED_ON = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@dataclass(frozen=True)
class Launch:
    """What came of one."""

    report: Report
    status: int
    """The program's own."""
    cuts: list[Cut]
    forced: list[Forced]
    reached: set[Reached]
    failure: Failure | None


def launch(job: Job, plan: Plan, overlay: Overlay) -> Launch:
    folder = Path(tempfile.mkdtemp(dir=overlay.exchange))
    (order := folder / "order").write_bytes(pickle.dumps(Order(job, folder, plan)))
    command = [sys.executable, *_interpreter_flags(), "-c", _START, _first_on_path(), str(order)]
    environment = overlay.environment() | as_rank(job, plan.rank)
    output = subprocess.DEVNULL if plan.rank else None
    with (
        subprocess.Popen(command, env=environment, stdout=output, stderr=output, close_fds=False) as process,
        _signals_passed_to(process),
    ):
        try:
            process.wait(_SECONDS_FOR_ANOTHER_RANK if plan.rank else None)
        except subprocess.TimeoutExpired:
            process.terminate()
    journal = Journal(folder)
    for refusal in journal.entries(Refused):
        raise UnusableJobError(refusal.reason)
    ended = next(iter(journal.entries(Ended)), None) or _killed(process.returncode)
    failure = next(iter(journal.entries(Failure)), None) if ended.status else None
    reached = set(journal.entries(Reached))
    return Launch(ended.report, ended.status, journal.entries(Cut), journal.entries(Forced), reached, failure)


def _interpreter_flags() -> list[str]:
    """This Python's own, less those that ignore PYTHONPATH, by which a Python enters the overlay."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    replaced = {"-E": (), "-S": (), "-I": ("-s", "-P")}
    return [each for flag in flags for each in replaced.get(flag, (flag,))]


def _first_on_path() -> str:
    """The launch finds torchstray where this process did. The program's own folder then takes this place."""
    return sys.path[0] if sys.flags.safe_path else str(Path(__file__).parents[2])


def _killed(status: int) -> Ended:
    cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
    hint = " That usually means that this machine ran out of memory." if status == -signal.SIGKILL else ""
    caveat = f"The program {cause} before it could report, so its findings are lost.{hint}"
    return Ended(Report(caveats=(caveat,), complete=False), UNUSABLE)


@contextmanager
def _signals_passed_to(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """The launch then reports what it has so far."""

    def pass_on(number: int, _frame: object) -> None:
        if number != signal.SIGINT or not sys.stderr.isatty():  # A terminal sends Ctrl-C to both of us.
            process.send_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, pass_on) for number in _PASSED_ON if is_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
