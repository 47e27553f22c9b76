"""Whether a job would resume from what it saved."""

import linecache
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from torchstray.dry_run.journal import Reached
from torchstray.dry_run.launching import Launch
from torchstray.library_folders import is_in_library_folder
from torchstray.overlay import Change, Search

_LIBRARIES_THAT_RESUME = ("trainer_utils.py", "checkpoint.py")
"""Other libraries look only to avoid a name that is taken."""
_CHECKPOINTS = {".safetensors", ".ckpt", ".pkl", ".pickle", ".npz", ".distcp"}
"""Those that `torch.save` need not have written."""
_NO_CHECKPOINTS = {".log", ".txt", ".csv", ".tsv", ".jsonl", ".png", ".jpg", ".gif", ".mp4", ".wav", ".yaml"}
_POINTERS = ("latest", "last", "checkpoint")
"""How the name of a text file begins that says which checkpoint is the newest."""
_ONLY_REMOVES = re.compile(r" *if .*:.*\n( +)\S*\b(remove|unlink|rmtree)\(.*\n(?!\1)")
_MOST_LINES = 10


def place_to_resume_from(searches: Iterable[Search], reached: Collection[Reached]) -> Path | None:
    """Where the program looked for a checkpoint, found none, and later wrote one."""
    for search in searches:
        file, suffixes = Path(search.file), {path.suffix for path in search.written}
        may_resume = file.name in _LIBRARIES_THAT_RESUME or Reached.LIBRARY_SEARCH in reached
        if (is_in_library_folder(search.file) and not may_resume) or _makes_room(search):
            continue
        is_pointer = search.path in search.written and search.path.name.startswith(_POINTERS)
        if suffixes & _CHECKPOINTS or (
            Reached.SAVE in reached and (is_pointer or suffixes - _NO_CHECKPOINTS)
        ):
            return search.path
    return None


def _makes_room(search: Search) -> bool:
    """Whether it is like `if exists(path): remove(path)`."""
    lines = linecache.getlines(search.file)[search.line - 1 : search.line + _MOST_LINES]
    return bool(_ONLY_REMOVES.match("".join(line for line in lines if line.partition("#")[0].strip())))


def has_resumed(second: Launch, changes: Iterable[Change]) -> bool:
    """A program may look for its output only to avoid writing over it. Only `torch.load` is seen."""
    has_other_readers = any(change.path.suffix in _CHECKPOINTS for change in changes)
    return Reached.LOAD in second.reached or has_other_readers


def is_refusal_to_overwrite(second: Launch) -> bool:
    if (failure := second.failure) is None or second.cuts or Reached.LOAD in second.reached:
        return False
    return failure.is_deliberate or "exist" in failure.summary.lower()
