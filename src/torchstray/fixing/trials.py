"""Running one version of the program in another process, with its output kept and no file changed."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NoReturn

from torchstray.compat.imports import import_compiler
from torchstray.compat.shutdown import disown_finalizers
from torchstray.dry_run import UnusableJobError
from torchstray.fixing.facts import Observation, Observations
from torchstray.fixing.jobs import Job
from torchstray.fixing.recording import Recording, records_in
from torchstray.fixing.values import RunValues
from torchstray.overlay import Overlay, scratch_overlay
from torchstray.report.finding import Location
from torchstray.running import Outcome, UnusableProgramError

_REQUEST, _OUTCOME, _STDOUT, _STDERR = "request", "outcome", "stdout", "stderr"
_ENTRY = f"import pathlib, sys; from {__name__} import serve; serve(pathlib.Path(sys.argv[1]))"
_LEAST_PATIENCE, _PATIENCE = 120, 10
"""An edit may make a program hang. It gets this many seconds, and this many times the first run's."""


class TrialError(Exception):
    """A trial ended with no report."""


@dataclass(frozen=True)
class Trial:
    outcome: Outcome
    observations: Observations
    values: RunValues
    error: str
    """The last line of stderr, if the program failed."""


class Trials:
    def __init__(self, may_fork: bool, warn: Callable[[str], None]) -> None:
        """A fork saves each trial the seconds of importing torch. It is sound until torch has computed."""
        self._forks = may_fork and sys.platform == "linux"
        self._warn_once = cache(warn)
        self._time_limit: float | None = None

    def run(self, job: Job, edited: Mapping[str, bytes], watched: Collection[Location]) -> Trial:
        with scratch_overlay() as overlay:
            folder, start = overlay.exchange / "trial", time.monotonic()
            folder.mkdir()
            for path, content in edited.items():
                overlay.write(Path(path), content)
            recording = Recording(folder, frozenset(watched), frozenset(edited), has_values=not job.is_dry)
            (folder / _REQUEST).write_bytes(pickle.dumps((job, str(overlay.folder), recording)))
            if overlay.warning:
                self._warn_once(overlay.warning)
            self._wait_for(self._start(job, folder))
            trial = _trial_in(folder)
            if trial.error and (limit := overlay.limit_behind(trial.error)):
                self._warn_once(limit)
        if self._time_limit is None and not trial.outcome.status:
            self._time_limit = _LEAST_PATIENCE + _PATIENCE * (time.monotonic() - start)
        return trial

    def _start(self, job: Job, folder: Path) -> tuple[int, Callable[[], object]]:
        """The process id, and how to wait for it."""
        if not self._forks:
            child = subprocess.Popen([sys.executable, "-c", _ENTRY, folder], env=_steady_environment())
            return child.pid, child.wait
        if not job.is_dry:  # A dry run starts new processes of its own.
            import_compiler()
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            disown_finalizers()
            serve(folder)
        return pid, lambda: os.waitpid(pid, 0)

    def _wait_for(self, child: tuple[int, Callable[[], object]]) -> None:
        pid, wait = child
        timer = threading.Timer(self._time_limit or threading.TIMEOUT_MAX, os.kill, (pid, signal.SIGTERM))
        timer.start()
        try:
            wait()
        except KeyboardInterrupt:
            os.kill(pid, signal.SIGTERM)
            wait()
            raise
        finally:
            timer.cancel()
            timer.join()


def _steady_environment() -> dict[str, str]:
    """The order of a set of names must be the same in every trial."""
    return {"PYTHONHASHSEED": "0", **os.environ}


def serve(folder: Path) -> NoReturn:
    """Be the process of the trial that was requested in `folder`."""

    def publish(outcome: Outcome | UnusableProgramError | UnusableJobError) -> int:
        (folder / _OUTCOME).write_bytes(pickle.dumps(outcome))
        return 0

    try:
        _redirect_streams(folder)
        job, overlay, recording = pickle.loads((folder / _REQUEST).read_bytes())
        job.launch(Overlay.at(overlay), recording, publish)
    except (UnusableProgramError, UnusableJobError) as error:
        publish(error)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _redirect_streams(folder: Path) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name, stream in ((1, _STDOUT, sys.stdout), (2, _STDERR, sys.stderr)):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _trial_in(folder: Path) -> Trial:
    printed, errors = (_text_of(folder / name) for name in (_STDOUT, _STDERR))
    last_error = errors.strip().rpartition("\n")[2]
    if not (folder / _OUTCOME).exists():
        raise TrialError(f"the program ended with no report: {last_error}".removesuffix(": "))
    outcome = pickle.loads((folder / _OUTCOME).read_bytes())
    if isinstance(outcome, Exception):
        raise outcome
    observations: Observations = {}
    records = records_in(folder)
    for record in records:
        for location, seen in record.observations.items():
            observations.setdefault(location, Observation()).merge(seen)
    values = RunValues({record.name: record.summaries for record in records if record.name}, printed)
    return Trial(outcome, observations, values, last_error if outcome.status else "")


def _text_of(file: Path) -> str:
    return file.read_text(errors="replace") if file.exists() else ""
