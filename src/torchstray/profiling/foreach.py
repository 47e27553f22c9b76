"""On a GPU, torch's optimizers update all parameters in each launch. The simulator updates one at a time."""

import inspect
import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

from torchstray.compat.optimizers import UPDATES
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.cuda.memory.optimizers import uses_foreach
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around_internal
from torchstray.profiling.line_costs import LineCosts
from torchstray.profiling.totals import NOTHING, Totals


def patches(line_costs: LineCosts) -> Iterator[Patch]:
    for update in UPDATES:
        names = list(inspect.signature(update.value).parameters)
        yield around_internal(update, partial(_update, line_costs, names))


def _update(
    line_costs: LineCosts,
    names: Sequence[str],
    machine: Machine,
    original: Function,
    /,
    *args: Any,
    **kwargs: Any,
) -> None:
    arguments = dict(zip(names, args, strict=False)) | kwargs
    with line_costs.withheld() as charges:
        original(*args, **kwargs)
    totals = reduce(Totals.plus, charges, NOTHING)
    ops = totals.ops
    # With `foreach=True` the simulator runs the foreach operators too, so their count is right already.
    if ops and arguments.get("foreach") is None and uses_foreach(arguments):
        ops = math.ceil(ops / len(arguments["params"]))
    can_fuse = "fused" in names and not arguments.get("fused")
    line_costs.charge(
        totals._replace(ops=ops, fusible_ops=max(ops - 1, 0) if can_fuse else 0, batch_seconds=0)
    )
