"""Holds the simulated MPS against the lists of what fails in torch's own tests on real Macs.

It runs a few float32 samples of each operation of OpInfo, forward and backward: `python -m conformance.mps`.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from conformance.refusals.samples import operations, samples_of
from torchstray.devices.simulation import Simulation

_REFUSALS = ("for the MPS device", "Adaptive pool MPS", "support float64")
_SAMPLES, _MOST_SAMPLES = 12, 400


def main() -> int:
    source = Path(torch.__file__).with_name("testing") / "_internal/common_mps.py"
    tree = ast.parse(source.read_text())
    unimplemented = set(_failing_in_float32(tree, "UNIMPLEMENTED_XFAILLIST"))
    mentioned = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    ops = {op.name + op.variant_test_name: op for op in operations().values()}
    with Simulation("mps"):
        refused = {
            name: error for name, op in ops.items() if (error := _refusal_of(op, name in unimplemented))
        }
    listed = unimplemented & set(ops)
    unknown = {name for name in refused if name not in mentioned and not _is_marked(ops[name])}
    print(f"{len(listed & set(refused))} of {len(listed)} listed operations are refused")
    print("Not refused:", *sorted(listed - set(refused)))
    print(f"{len(unknown)} of the {len(refused)} refused operations are in none of torch's lists")
    for name in sorted(unknown):
        print(f"  {name}: {refused[name]}")
    return int(bool(unknown) or len(listed & set(refused)) < 0.9 * len(listed))


def _failing_in_float32(tree: ast.Module, table: str) -> Iterator[str]:
    """The table exists only on a Mac, so its source is read. An entry has its dtypes, or None for all."""
    for node in ast.walk(tree):
        match node:
            case ast.AnnAssign(ast.Name(name), _, ast.Dict() as entries) | ast.Assign(
                [ast.Name(name)], ast.Dict() as entries
            ) if name == table:
                for key, dtypes in zip(entries.keys, map(ast.unparse, entries.values), strict=True):
                    if dtypes == "None" or "float32" in dtypes:
                        yield key.value


def _refusal_of(op: Any, is_listed: bool) -> str | None:
    """An operation may be listed for one of its many samples."""
    for sample in samples_of(op, "float32", _MOST_SAMPLES if is_listed else _SAMPLES):
        outcome = sample.attempt("mps")
        if any(words in outcome for words in _REFUSALS):
            return outcome
    return None


def _is_marked(op: Any) -> bool:
    """Whether OpInfo itself skips it on MPS, expects it to fail there, or gives it no float32."""
    return torch.float32 not in op.supported_dtypes("mps") or any(
        getattr(each, "device_type", None) == "mps" for each in op.decorators
    )


if __name__ == "__main__":
    sys.exit(main())
