"""`torchstray run`: an unmodified program on a simulated device, with every watch on.

`main_process.py` runs the program and makes the report. `monitor.py` is what every process has on.
"""

import torch  # noqa: F401 - Before any module of ours is half loaded: see `diagnose.subprocesses`.

from torchstray.running.main_process import Outcome, run_and_exit, run_program
from torchstray.running.options import RunOptions
from torchstray.running.program import Program, UnusableProgramError

__all__ = ["Outcome", "Program", "RunOptions", "UnusableProgramError", "run_and_exit", "run_program"]
