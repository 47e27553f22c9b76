"""A failure of our own must not end the user's program, nor pass for theirs, nor go unsaid."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torchstray.compat.storage import disable_torch_function
from torchstray.devices.simulation import active
from torchstray.diagnose.findings import first_line

PREFIX = "A fault in torchstray"


@contextmanager
def contained(activity: str) -> Iterator[None]:
    """Look at the program's objects, unseen by it. They can be anything, and threads can change them."""
    try:
        with disable_torch_function():
            yield
    except Exception as error:
        sentence = f"{PREFIX} kept it from {activity}. {type(error).__name__}: {first_line(error)}"
        if (simulation := active()) is None:
            print(sentence, file=sys.stderr)
        elif sentence not in simulation.caveats:
            simulation.caveats.append(sentence)
