"""The private tables of the `copy` module."""

import copy
from collections.abc import Iterator
from types import FunctionType

from torchstray.compat.patching import Patch

_REASON = "From Python 3.14 on, `deepcopy` gives a function back without a look at its memo."


def memo_for_functions() -> Iterator[Patch]:
    """Patches under which `deepcopy` replaces a function that its memo has, and shares any other."""
    tables = vars(copy)
    if "_atomic_types" in tables:
        copiers = tables["_deepcopy_dispatch"] | {FunctionType: lambda function, _memo: function}
        yield Patch(copy, "_deepcopy_dispatch", copiers, _REASON)
        yield Patch(copy, "_atomic_types", tables["_atomic_types"] - {FunctionType}, _REASON)
