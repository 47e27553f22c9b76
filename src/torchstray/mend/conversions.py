"""Variants of the conversion that `nn.Module` applies to each tensor."""

import weakref

import torch
from torch import Tensor

from torchstray.compat.conversion import Convert, method_behind
from torchstray.mend.treatment import MovePolicy
from torchstray.state.tags import device_of

_RESULTS = "_torchstray_results"


def adapted(convert: Convert, treatment: MovePolicy) -> Convert:
    """`convert`, held back as far as the treatment asks."""
    if treatment is MovePolicy.REGISTERED:
        return convert
    discards_values = method_behind(convert) == "to_empty"

    def convert_constant(tensor: Tensor) -> Tensor:
        keeps_values = discards_values and device_of(tensor).type != "meta"
        if tensor.is_quantized or (
            treatment is MovePolicy.CONSTANT and tensor.is_floating_point() and not keeps_values
        ):
            return convert(tensor)
        # The conversion is opaque, so an empty tensor shows where it leads.
        dtype = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
        probe = convert(torch.empty(0, dtype=dtype, device=tensor.device))
        if discards_values:
            return tensor.to(probe.device) if keeps_values else convert(tensor)
        return convert(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

    return convert_constant


def shared_between_siblings(convert: Convert) -> Convert:
    """An unrepaired parent hands one conversion to each repaired child, and two may hold the same tensor.

    The results are kept on the conversion, which torch makes anew for each move.
    """
    if method_behind(convert) is None:
        return convert
    results: dict[int, tuple[weakref.ref[Tensor], Tensor]] = vars(convert).setdefault(_RESULTS, {})

    def convert_once(tensor: Tensor) -> Tensor:
        if (earlier := results.get(id(tensor))) and earlier[0]() is tensor:
            return earlier[1]
        result = convert(tensor)
        if result is not tensor and type(tensor) is Tensor and not tensor.requires_grad:
            results[id(tensor)] = weakref.ref(tensor), result
        return result

    convert_once.__qualname__ = convert.__qualname__
    return convert_once
