"""Measures the rules of the simulated XLA on real torch-xla: `python -m conformance.mixes.measure_xla`.

Each operator that a trial reaches is called again on XLA, with one argument left on the CPU, once as it was
and once cut down to 0 dimensions. devices/xla/rules.py explains the table that comes of it.
"""

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_flatten_with_path, tree_map_only, tree_unflatten

from conformance.mixes import isolation
from conformance.mixes.record import SUITES, start_xla
from torchstray.compat.operators import OperatorMode, describe
from torchstray.selfcheck.outcomes import is_ok
from torchstray.selfcheck.trials import MixTrial, attempt

_TABLE = Path(__file__).parents[2] / "src/torchstray/devices/xla/measured.json"
_CALLS_AN_OPERATOR = 3
_Probe = tuple[Any, dict[str, Any]]


class _Collector(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Any, dict[tuple, dict[str, Any]]] = defaultdict(dict)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        names = (formal.name for formal in describe(func).formals)
        values = dict(zip(names, args, strict=False)) | (kwargs or {})
        tensors = [(name, leaf) for name, leaf in _leaves(values) if isinstance(leaf, torch.Tensor)]
        # The `_unsafe_masked` operators move some arguments to each other, so only their parts have rules.
        if (
            len(tensors) > 1
            and func.namespace == "aten"
            and not func.name().startswith("aten::_unsafe_masked")
        ):
            kinds = tuple((name, tensor.dim() == 0) for name, tensor in tensors)
            self.calls[func].setdefault(kinds, tree_map_only(torch.Tensor, torch.clone, values))
        return func(*args, **(kwargs or {}))


def main() -> None:
    probes = list(_probes())
    start_xla()
    votes: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for (operator, _), found in zip(probes, isolation.results(_measure, probes), strict=True):
        for argument, outcome in found or ():
            votes[describe(operator).name][argument][outcome] += 1
    numbers = {"accelerator": 0, "cpu": 1}
    lines = []
    for name, arguments in sorted(votes.items()):
        # Where the samples disagree the mix is accepted: a false alarm is worse than a miss.
        chosen = {
            key: min(seen, key=lambda o: (o not in ("accelerator", "cpu"), -seen[o]))
            for key, seen in arguments.items()
        }
        row = {key: numbers.setdefault(outcome, len(numbers)) for key, outcome in chosen.items()}
        lines.append(f"{json.dumps(name)}: {json.dumps(row)}")
    rows = ",\n".join(lines)
    _TABLE.write_text(
        f'{{"operators": {{\n{rows}\n}},\n"outcomes": {json.dumps(list(numbers), indent=0)}}}\n'
    )
    print(f"{len(lines)} operators, from {len(probes)} calls")


def _probes() -> Iterator[_Probe]:
    collector = _Collector()
    for suite in SUITES.values():
        for trials in suite.groups().values():
            for trial in trials():
                with suppress(Exception), collector:
                    trial.run(["cpu"] * len(trial.operands))
    for operator, calls in collector.calls.items():
        # Calls with many tensors and few scalars show the most. The last shows the rules for scalars.
        order = sorted(calls, key=lambda kinds: (sum(scalar for _, scalar in kinds), -len(dict(kinds))))
        yield from (
            (operator, calls[kinds]) for kinds in dict.fromkeys([*order[:_CALLS_AN_OPERATOR], order[-1]])
        )


def _measure(probe: _Probe) -> list[tuple[str, str]]:
    operator, values = probe
    found = []
    for at, (name, leaf) in enumerate(_leaves(values)):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            for tensor in [leaf, *([leaf.flatten()[0]] if leaf.dim() and leaf.numel() else [])]:
                if outcome := _left_behind(operator, values, at, tensor):
                    found.append((name if tensor.dim() else f"{name} 0-dim", outcome))
    return found


def _left_behind(operator: Any, values: dict[str, Any], at: int, tensor: torch.Tensor) -> str | None:
    """What comes of the call with `tensor`, on the CPU, as leaf number `at`. None if that is no call."""
    leaves = [leaf for _, leaf in _leaves(values)]
    leaves[at] = tensor
    structure = tree_flatten_with_path(values)[1]
    slots = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def call(operands: list[torch.Tensor]) -> Any:
        moved = dict(zip(slots, operands, strict=True))
        return operator(**tree_unflatten([moved.get(i, leaf) for i, leaf in enumerate(leaves)], structure))

    trial = MixTrial("", [leaves[slot] for slot in slots], call)
    if not all(is_ok(attempt(trial, "xla", letter * len(slots))[0]) for letter in "cd"):
        return None
    outcome, _ = attempt(trial, "xla", "".join("c" if slot == at else "d" for slot in slots))
    if is_ok(outcome):
        return "cpu" if outcome.startswith("ok cpu") else "accelerator"
    outcome = re.sub(r"\S+\.(cpp|h):\d+ : ", "", outcome)
    return re.sub(r"at index \d+", "at index $position", re.sub(r"(?<=Got: )\S+", "$type", outcome))


def _leaves(values: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(path[0].key, leaf) for path, leaf in tree_flatten_with_path(values)[0]]


if __name__ == "__main__":
    sys.exit(main())
