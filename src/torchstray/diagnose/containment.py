"""Catches faults of our own, so that they neither end the user's program nor go unreported."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchstray.compat.storage import disable_torch_function
from torchstray.devices.simulation import active
from torchstray.report.report import FAULT_PREFIX

LOG_VARIABLE = "TORCHSTRAY_FAULT_LOG"
"""Names a file to which the traceback of each fault is added."""


@contextmanager
def contained(activity: str) -> Iterator[None]:
    """Run the block unseen by the program, and record an exception in it as a fault of ours.

    `activity` finishes the sentence "A fault in torchstray kept it from ...".
    """
    try:
        with disable_torch_function():
            yield
    except Exception as error:
        record_fault(activity, error)


def record_fault(activity: str, error: Exception) -> None:
    summary = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    sentence = f"{FAULT_PREFIX} kept it from {activity}. {summary}"
    if (simulation := active()) is None:
        print(sentence, file=sys.stderr)
    elif sentence in simulation.caveats:
        return
    else:
        simulation.caveats.append(sentence)
    if log := os.environ.get(LOG_VARIABLE):
        with suppress(OSError), Path(log).open("a", encoding="utf-8") as file:
            print(sentence, "".join(traceback.format_exception(error)), sep="\n", file=file)
