"""Trials made from the samples with which torch tests its own operators."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from torchstray.selfcheck.outcomes import is_ok
from torchstray.selfcheck.trials import MixTrial, attempt_on_cpu

_DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bool)
# These would read past the end of a 0-dim weight.
_UNCHECKED_SHAPES = ("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update")
_SAMPLES_READ = 60
_SAMPLES_KEPT = 3


def groups() -> dict[str, Callable[[], Iterator[MixTrial]]]:
    from torch.testing._internal.common_methods_invocations import op_db

    # The memory that `resize_as_` adds is uninitialised, so no two runs agree.
    return {op.full_name: partial(_trials, op) for op in op_db if op.name != "resize_as_"}


def _trials(op: Any) -> Iterator[MixTrial]:
    return iter({trial.key: trial for trial in _candidates(op)}.values())


def _candidates(op: Any) -> Iterator[MixTrial]:
    for index, sample in enumerate(_samples(op)):
        variants = {"call": op.op, "inplace": op.inplace_variant}
        scalars = _with_scalars(sample) if index == 0 and op.name not in _UNCHECKED_SHAPES else ()
        for inputs in (sample, *scalars):
            candidates = [_trial(name, call, inputs) for name, call in variants.items() if call]
            if op.supports_out and index == 0 and inputs is sample:
                candidates += _with_out(op.op, inputs)
            for trial in candidates:
                if len(trial.operands) > 1 and is_ok(attempt_on_cpu(trial)[0]):
                    yield trial


def _samples(op: Any) -> list[Any]:
    """A few samples that differ in which tensors they pass. Those with no single values come first."""
    dtype = next((dtype for dtype in _DTYPES if dtype in op.supported_dtypes("cpu")), None)
    if dtype is None:
        return []
    torch.manual_seed(0)
    distinct = {}
    for sample in islice(op.sample_inputs("cpu", dtype), _SAMPLES_READ):
        inputs = ((sample.input, *sample.args), sample.kwargs)
        tensors = [leaf for leaf in tree_flatten(inputs)[0] if isinstance(leaf, torch.Tensor)]
        if all(tensor.layout == torch.strided and tensor.numel() for tensor in tensors):
            distinct.setdefault(tuple((t.dim() == 0, t.numel() == 1, t.dtype) for t in tensors), inputs)
    order = sorted(distinct, key=lambda kinds: (len(kinds) < 2, any(kind[1] for kind in kinds), -len(kinds)))
    return [distinct[kinds] for kinds in order[:_SAMPLES_KEPT]]


def _with_scalars(inputs: Any) -> Iterator[Any]:
    """The sample with each of its tensors in turn cut down to 0 dimensions, which have rules of their own."""
    leaves, structure = tree_flatten(inputs)
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and leaf.dim():
            yield tree_unflatten([*leaves[:at], leaf.flatten()[0].clone(), *leaves[at + 1 :]], structure)


def _with_out(function: Callable[..., Any], inputs: Any) -> list[MixTrial]:
    plain = _trial("call", function, inputs)
    _, result = attempt_on_cpu(plain)
    if not isinstance(result, torch.Tensor | tuple):
        return []
    out = result if isinstance(result, torch.Tensor) else tuple(result)
    return [_trial("out", function, (inputs[0], inputs[1] | {"out": out}))]


def _trial(variant: str, function: Callable[..., Any], inputs: Any) -> MixTrial:
    leaves, structure = tree_flatten(inputs)

    def call(operands: list[Any]) -> Any:
        moved = iter(operands)
        args, kwargs = tree_unflatten(
            [next(moved) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], structure
        )
        return function(*args, **kwargs)

    signature = repr([list(inputs[1]), *map(_describe, leaves)])
    operands = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return MixTrial(f"{variant} {zlib.crc32(signature.encode()):08x}", operands, call)


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return tuple(leaf.shape), leaf.dtype
    return leaf if isinstance(leaf, int | str | None) else type(leaf).__name__
