"""The folder through which the processes of a run tell the first one what they have done."""

import os
from contextlib import suppress
from pathlib import Path


def new_stem(folder: Path) -> Path:
    """A name for this process's files. A process id can be used twice in a long run."""
    return folder / f"{os.getpid()}-{os.urandom(4).hex()}"


def post(file: Path, content: bytes) -> None:
    """Write in one step, since the writer can be killed at any time. Does nothing once the run is over."""
    draft = file.with_suffix(".draft")
    with suppress(FileNotFoundError):
        draft.write_bytes(content)
        draft.replace(file)
