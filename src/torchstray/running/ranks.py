"""Which processes are ranks. One that a launcher started holds a lock, which ends when it does."""

import os
import sys
from pathlib import Path

import torch.distributed as dist

from torchstray.compat.processes import is_multiprocessing_child

if sys.platform != "win32":
    import fcntl

_SUFFIX = ".alive"


def own_rank() -> int | None:
    """None unless this process is in a process group at this moment."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else None


def is_launched_rank() -> bool:
    """A rank's DataLoader workers have its variables too."""
    return not {"RANK", "LOCAL_RANK"}.isdisjoint(os.environ) and not is_multiprocessing_child()


def register_rank(folder: Path) -> None:
    if sys.platform != "win32":
        # This kind of lock is not passed on to a fork, and lasts as long as the descriptor stays open.
        fcntl.lockf(os.open(folder / f"{os.getpid()}{_SUFFIX}", os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)


def living_ranks(folder: Path) -> list[int]:
    """Their process ids."""
    return [int(path.stem) for path in folder.glob(f"*{_SUFFIX}") if _is_locked(path)]


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return True
    return False
