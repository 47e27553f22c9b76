"""The shapes, strides and dtypes of an operator's results, from its meta kernel."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import untyped_storage
from torchstray.compat.operators import returns_anything
from torchstray.devices.hollow.pages import Layout
from torchstray.devices.operator_hook import OperatorCall
from torchstray.devices.placement import tensors_in

_MOST_KEPT = 20_000
_META = torch.device("meta")
_CONVOLUTION_INPUT = {torch.ops.aten.convolution.default: 0, torch.ops.aten.convolution_backward.default: 1}
"""Its position among the arguments. The weight comes next."""
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True, slots=True)
class Operand:
    """A result that is one of the call's own tensors."""

    position: int
    resized: Layout | None


@dataclass(frozen=True, slots=True)
class Results:
    structure: Any
    """What the operator returns, with a `Layout` or an `Operand` in the place of each tensor."""
    largest: Layout | None
    """Of the tensors that it makes or resizes."""


class Layouts:
    """Meta kernels are slow, and a job repeats its shapes, so each answer is kept."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Results | None] = {}

    def results_of(self, call: OperatorCall, *, numbers_matter: bool) -> Results | None:
        """None if the meta kernel fails, or if there is none. A float need not matter, as a rate does not."""
        key = (call.operator, _signature(call.args, numbers_matter), torch.get_default_dtype())
        if call.kwargs:
            key += (tuple(call.kwargs), _signature(call.kwargs.values(), numbers_matter))  # type: ignore[assignment]
        try:
            return self._known[key]
        except KeyError:
            if len(self._known) >= _MOST_KEPT:
                self._known.clear()
            results = self._known[key] = _run_on_meta(call)
            return results
        except TypeError:  # A custom operator can take an object that has no hash.
            return _run_on_meta(call)


def map_tensors(
    function: Callable[[Tensor], Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """An operator's arguments, with each tensor replaced, in the order of `OperatorCall.inputs`."""
    return _mapped(function, list(args)), {name: _mapped(function, value) for name, value in kwargs.items()}


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A nested function that calls itself is a cycle, which would keep tensors alive on the device."""
    if isinstance(value, Tensor):
        return function(value)
    if not isinstance(value, list | tuple):
        return value
    return (list if isinstance(value, list) else tuple)(_mapped(function, item) for item in value)


def dense_layout(dtype: torch.dtype, shape: Sequence[int]) -> Layout:
    strides = tuple(prod(shape[index + 1 :]) for index in range(len(shape)))
    return Layout(dtype, tuple(shape), strides, prod(shape))


def _signature(values: Any, numbers_matter: bool) -> tuple[Hashable, ...]:
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if isinstance(value, Tensor):
            parts += (value.dtype, value.shape, value.stride())
        elif kind is list or kind is tuple:
            parts.append(_signature(value, numbers_matter))
        elif kind is float:
            parts += (float, value if numbers_matter else None)
        elif not isinstance(value, torch.Generator):
            parts += (kind, value)
    return tuple(parts)


def _run_on_meta(call: OperatorCall) -> Results | None:
    args, kwargs = map_tensors(_on_meta, call.args, call.kwargs)
    operands = tensors_in((*args, *kwargs.values()))
    overrides = {"device": _META, "generator": None, "pin_memory": False}
    kwargs |= {name: value for name, value in overrides.items() if name in kwargs}
    if not operands:
        kwargs["device"] = _META
    made: list[Layout] = []

    def described(value: Tensor) -> Any:
        position = next((at for at, operand in enumerate(operands) if operand is value), None)
        if position is not None and value.shape == call.inputs[position].shape:
            return Operand(position, None)
        made.append(_layout_of(value))
        return made[-1] if position is None else Operand(position, made[-1])

    try:
        structure = _mapped(described, _meta_results(call.operator, args, kwargs))
    except NotImplementedError:  # An operator that only writes, as a fused optimizer does, needs no kernel.
        return None if returns_anything(call.operator) else Results(None, None)
    except Exception:  # The real kernel then runs, and raises the real error if there is one.
        return None
    return Results(structure, max(made, key=lambda layout: layout.elements, default=None))


def _meta_results(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Unlike its meta kernel, a convolution puts channels last if its input or its weight has them so."""
    results = operator(*args, **kwargs)
    if (position := _CONVOLUTION_INPUT.get(operator)) is None:
        return results
    rank = args[position].dim()
    form = _CHANNELS_LAST.get(rank)
    if not form or not any(
        each.is_contiguous(memory_format=form) and not each.is_contiguous()
        for each in args[position : position + 2]
    ):
        return results

    def laid_out(result: Tensor | None) -> Tensor | None:
        return result if result is None or result.dim() != rank else result.contiguous(memory_format=form)

    return laid_out(results) if isinstance(results, Tensor) else tuple(map(laid_out, results))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _layout_of(tensor: Tensor) -> Layout:
    untyped_storage(tensor)  # It raises for a sparse result, which cannot be hollow.
    shape, stride = tuple(tensor.shape), tensor.stride()
    last = sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return Layout(tensor.dtype, shape, stride, last + 1 if tensor.numel() else 0)
