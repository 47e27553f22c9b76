"""`torchstray dry-run`: a run with hollow tensors and short loops, which changes no file.

`launches.py` starts the program in a new process, as often as it takes, and makes one report. It needs no
torch. In that process, `launch.py` runs the program as `run` does, with the shortcuts of `shortcuts.py`.
"""

from torchstray.dry_run.job import Job, UnusableJobError
from torchstray.dry_run.launches import Result, dry_run

__all__ = ["Job", "Result", "UnusableJobError", "dry_run"]
