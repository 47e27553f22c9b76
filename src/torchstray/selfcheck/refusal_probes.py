"""Small calls on one GPU that CUDA refuses, or that it alone runs. They need only torch.

Each probe takes a device, real or simulated, and reads no value from it:

>>> outcome_of(PROBES["matmul of int64"], "cuda")
'NotImplementedError: "addmm_cuda" not implemented for \\'Long\\''
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, float64, int32, int64, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchstray.selfcheck.outcomes import describe_error

Probe = Callable[[str], object]

_FLASH, _EFFICIENT, _MATH = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


def outcome_of(probe: Probe, device: str) -> str:
    """The error's type and first line, or "ok" and the dtype of the result."""
    try:
        with warnings.catch_warnings(action="ignore"):
            result = probe(device)
    except Exception as error:
        return describe_error(error)
    return f"ok {result.dtype}" if isinstance(result, Tensor) else "ok"


@contextmanager
def deterministic(is_on: bool = True, *, warn_only: bool = False) -> Iterator[None]:
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(("warn" if warn_only else "error") if is_on else "default")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _ones(device: str, *shape: int, dtype: torch.dtype = float32) -> Tensor:
    return torch.ones(shape, dtype=dtype, device=device, requires_grad=dtype.is_floating_point)


def _labels(device: str, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=int64, device=device)


def _trained(probe: Callable[[str], Tensor], *, warn_only: bool = False) -> Probe:
    """The probe and its backward pass, in deterministic mode."""

    def run(device: str) -> None:
        with deterministic(warn_only=warn_only):
            if (result := probe(device)).requires_grad:
                result.sum().backward()

    return run


def _autocast(probe: Probe, dtype: torch.dtype = float16) -> Probe:
    def run(device: str) -> object:
        with torch.autocast(torch.device(device).type, dtype):
            return probe(device)

    return run


def _twice(result: Tensor, source: Tensor) -> None:
    (gradient,) = torch.autograd.grad(result.square().sum(), source, create_graph=True)
    gradient.square().sum().backward()


def _scaled_step(device: str, dtype: torch.dtype) -> None:
    weight = _ones(device, 2, dtype=dtype)
    scaler = torch.amp.GradScaler(torch.device(device).type)
    scaler.scale(weight.float().sum()).backward()
    scaler.unscale_(torch.optim.SGD([weight]))


def _attend(
    device: str, *only: SDPBackend, dtype: torch.dtype = float16, size: int = 8, keys: int = 4, **options: Any
) -> Tensor:
    query, key = _ones(device, 2, 3, 4, size, dtype=dtype), _ones(device, 2, 3, keys, size, dtype=dtype)
    if mask := options.pop("mask", None):
        options["attn_mask"] = torch.ones(4, keys, dtype=mask, device=device)
    with sdpa_kernel(list(only or (_FLASH, _EFFICIENT, _MATH))):
        return F.scaled_dot_product_attention(query, key, key, **options)


def _attend_twice(device: str, dtype: torch.dtype, *only: SDPBackend, dropout: float = 0.0) -> None:
    query = _ones(device, 2, 3, 4, 8, dtype=dtype)
    with sdpa_kernel(list(only or (_FLASH, _EFFICIENT, _MATH))):
        _twice(F.scaled_dot_product_attention(query, query, query, dropout_p=dropout), query)


def _recur(device: str, *, is_training: bool = True, columns: int = 2, uses_cudnn: bool = True) -> Any:
    layer, steps = nn.GRU(3, 3, num_layers=2).to(device).train(is_training), _ones(device, 4, 2, 3)
    with torch.backends.cudnn.flags(enabled=uses_cudnn):
        return layer(steps, torch.zeros(2, columns, 3, device=device)[:, :2])[0], steps


def _norm(function: Callable[..., Tensor], shape: Any, dtype: torch.dtype, weights: torch.dtype) -> Probe:
    return lambda d: function(_ones(d, 2, 4, dtype=dtype), shape, _ones(d, 4, dtype=weights))


def _masked(device: str, fill: Callable[[Tensor, Tensor], Any], dtype: torch.dtype = float16) -> object:
    return fill(
        torch.ones(2, 2, dtype=dtype, device=device), torch.ones(2, 2, dtype=torch.bool, device=device)
    )


_DTYPES: dict[str, Probe] = {
    "matmul of int64": lambda d: _labels(d, 2, 2) @ _labels(d, 2, 2),
    "matmul of empty int64": lambda d: _labels(d, 0, 2) @ _labels(d, 2, 2),
    "addmm_ of int32": lambda d: (x := _ones(d, 2, 2, dtype=int32)).clone().addmm_(x, x),
    "einsum of int64": lambda d: torch.einsum("bij,bjk->bik", _labels(d, 2, 2, 2), _labels(d, 2, 2, 2)),
    "inverse of float16": lambda d: torch.linalg.inv(_ones(d, 2, 2, dtype=float16)),
    "histc of int64": lambda d: torch.histc(_labels(d, 3), 2, 0, 1),
    "avg_pool3d of float16": lambda d: F.avg_pool3d(_ones(d, 1, 1, 2, 2, 2, dtype=float16), 2),
    "rfft of 8 float16": lambda d: torch.fft.rfft(_ones(d, 8, dtype=float16)),
    "rfft of 6 float16": lambda d: torch.fft.rfft(_ones(d, 6, dtype=float16)),
    "rfft of 8 bfloat16": lambda d: torch.fft.rfft(_ones(d, 8, dtype=bfloat16)),
    "rfft of 6 bfloat16": lambda d: torch.fft.rfft(_ones(d, 6, dtype=bfloat16)),
    "mm to float32": lambda d: torch.mm(x := _ones(d, 2, 2, dtype=float16), x, out_dtype=float32),
    "mm to float64": lambda d: torch.mm(x := _ones(d, 2, 2, dtype=float16), x, out_dtype=float64),
    "bmm to float32": lambda d: torch.bmm(x := _ones(d, 2, 2, 2, dtype=bfloat16), x, out_dtype=float32),
    "addmm to float32": lambda d: torch.addmm(x := _ones(d, 2, 2, dtype=float16), x, x, out_dtype=float32),
}
_MIXED_PRECISION: dict[str, Probe] = {
    "layer_norm of float16, float32 weight": _norm(F.layer_norm, (4,), float16, float32),
    "layer_norm of bfloat16, float32 weight": _norm(F.layer_norm, (4,), bfloat16, float32),
    "layer_norm under autocast": _autocast(_norm(F.layer_norm, (4,), float16, float32)),
    "group_norm of float16, float32 weight": _norm(F.group_norm, 2, float16, float32),
    "rms_norm of bfloat16, float32 weight": _norm(F.rms_norm, (4,), bfloat16, float32),
    "dot of bfloat16 under float16": _autocast(lambda d: torch.dot(x := _ones(d, 2, dtype=bfloat16), x)),
    "dot of float16 under bfloat16": _autocast(lambda d: (x := _ones(d, 2, dtype=float16)) @ x, bfloat16),
    "atan2 of float32 and bfloat16": _autocast(lambda d: _ones(d, 2).atan2(_ones(d, 2, dtype=bfloat16))),
    "BCELoss under autocast": _autocast(lambda d: nn.BCELoss()(_ones(d, 2), _ones(d, 2))),
    **{f"GradScaler on {t}": partial(_scaled_step, dtype=t) for t in (float16, bfloat16, float32)},
    "masked_fill of -1e9": partial(_masked, fill=lambda x, mask: x.masked_fill(mask, -1e9)),
    "masked_fill of -inf": partial(_masked, fill=lambda x, mask: x.masked_fill(mask, -torch.inf)),
    "masked_fill of -1e9 in bfloat16": partial(
        _masked, fill=lambda x, m: x.masked_fill(m, -1e9), dtype=bfloat16
    ),
    "masked_fill of float32's least in bfloat16": partial(
        _masked, fill=lambda x, mask: x.masked_fill(mask, torch.finfo(float32).min), dtype=bfloat16
    ),
    "fill_ of 1e5": partial(_masked, fill=lambda x, _: x.fill_(1e5)),
    "full_like of -1e9": partial(_masked, fill=lambda x, _: torch.full_like(x, -1e9)),
    "full of -1e9": lambda d: torch.full((2,), -1e9, dtype=float16, device=d),
    "full of one -1e9": lambda d: torch.full((), -1e9, dtype=float16, device=d),
    "where of -1e9": partial(_masked, fill=lambda x, mask: torch.where(mask, x, -1e9)),
    "assignment of -1e9 by mask": partial(_masked, fill=lambda x, mask: x.__setitem__(mask, -1e9)),
    "assignment of -1e9 to a row": partial(_masked, fill=lambda x, _: x.__setitem__(0, -1e9)),
    "index_fill of -1e9": partial(_masked, fill=lambda x, mask: x.index_fill(0, mask[0].long(), -1e9)),
    "scatter of -1e9": partial(_masked, fill=lambda x, mask: x.scatter(0, mask.long(), -1e9)),
    "pad with -1e9": partial(_masked, fill=lambda x, _: F.pad(x, (1, 1), value=-1e9)),
    "clamp to 1e9": partial(_masked, fill=lambda x, _: x.clamp(max=1e9)),
    "product with -1e9": partial(_masked, fill=lambda x, _: x * -1e9),
}
_DETERMINISM: dict[str, Probe] = {
    "2-D cross entropy": _trained(lambda d: F.cross_entropy(_ones(d, 1, 2, 2, 2), _labels(d, 1, 2, 2))),
    "2-D cross entropy, unreduced": _trained(
        lambda d: F.cross_entropy(_ones(d, 1, 2, 2, 2), _labels(d, 1, 2, 2), reduction="none")
    ),
    "1-D cross entropy": _trained(lambda d: F.cross_entropy(_ones(d, 2, 2), _labels(d, 2))),
    "adaptive pool to 3": _trained(lambda d: F.adaptive_avg_pool2d(_ones(d, 1, 1, 4, 4), 3)),
    "adaptive pool to 1": _trained(lambda d: F.adaptive_avg_pool2d(_ones(d, 1, 1, 4, 4), 1)),
    "adaptive pool, warn_only": _trained(
        lambda d: F.adaptive_avg_pool2d(_ones(d, 1, 4, 4), 3), warn_only=True
    ),
    **{
        f"{mode} resize": _trained(lambda d, mode=mode: F.interpolate(_ones(d, 1, 1, 2, 2), 3, mode=mode))  # type: ignore[misc]
        for mode in ("nearest", "bilinear", "bicubic")
    },
    "grid_sample": _trained(lambda d: F.grid_sample(_ones(d, 1, 1, 2, 2), _ones(d, 1, 2, 2, 2))),
    "bincount": _trained(lambda d: torch.bincount(_labels(d, 3))),
    "bincount with weights": _trained(lambda d: torch.bincount(_labels(d, 3), _ones(d, 3).detach())),
    "cumsum": _trained(lambda d: _ones(d, 3).cumsum(0)),
}
_ATTENTION: dict[str, Probe] = {
    "flash": lambda d: _attend(d, _FLASH),
    "flash of float32": lambda d: _attend(d, _FLASH, dtype=float32),
    "flash with a mask": lambda d: _attend(d, _FLASH, mask=torch.bool),
    "flash with head size 512": lambda d: _attend(d, _FLASH, size=512),
    "flash, causal with more keys": lambda d: _attend(d, _FLASH, keys=6, is_causal=True),
    "efficient of bfloat16": lambda d: _attend(d, _EFFICIENT, dtype=bfloat16),
    "efficient with head size 6": lambda d: _attend(d, _EFFICIENT, size=6),
    "float32 mask on float16": lambda d: _attend(d, mask=float32),
    "float32 mask on bfloat16": lambda d: _attend(d, dtype=bfloat16, mask=float32),
    "float32 mask on float16, math": lambda d: _attend(d, _MATH, mask=float32),
    "float32 mask under autocast": _autocast(lambda d: _attend(d, mask=float32)),
    "view of efficient attention": lambda d: _attend(d, dtype=float32).view(6, 4, 8),
    "view of flash attention": lambda d: _attend(d).view(6, 4, 8),
    "view of transposed efficient attention": lambda d: (
        _attend(d, dtype=float32).transpose(1, 2).view(2, 4, 24)
    ),
    **{
        f"second derivative of {t} attention": partial(_attend_twice, dtype=t)
        for t in (float16, float32, float64)
    },
    "second derivative of attention with dropout": lambda d: _attend_twice(d, float32, dropout=0.5),
    "second derivative of math attention": lambda d: _attend_twice(d, float32, _MATH),
}
_RECURRENCE: dict[str, Probe] = {
    "GRU trained": lambda d: _recur(d)[0].sum().backward(),
    "GRU trained in eval mode": lambda d: _recur(d, is_training=False)[0].sum().backward(),
    "GRU with a sliced state": lambda d: _recur(d, columns=3)[0],
    "second derivative of GRU": lambda d: _twice(*_recur(d)),
    "all of these without cuDNN": lambda d: _twice(
        *_recur(d, is_training=False, columns=3, uses_cudnn=False)
    ),
}
_NO_KERNEL: dict[str, Probe] = {
    "histogram": lambda d: torch.histogram(_ones(d, 3).detach(), 2),
    "to_mkldnn": lambda d: _ones(d, 3).to_mkldnn(),
    "apply_": lambda d: _labels(d, 3).apply_(abs),
    "map_": lambda d: _labels(d, 3).map_(_labels(d, 3), max),
    "lstsq by gelsd": lambda d: torch.linalg.lstsq(_ones(d, 2, 2), _ones(d, 2, 2), driver="gelsd"),
    "quantized linear": lambda d: torch.ao.nn.quantized.dynamic.Linear(2, 2)(_ones(d, 2, 2).detach()),
    "zeros, pinned": lambda d: torch.zeros(2, device=d, pin_memory=True),
    "empty_like, pinned": lambda d: torch.empty_like(_labels(d, 2), pin_memory=True),
    "tensor, pinned": lambda d: torch.tensor([1.0], device=d, pin_memory=True),
}

PROBES: dict[str, Probe] = _DTYPES | _MIXED_PRECISION | _DETERMINISM | _ATTENTION | _RECURRENCE | _NO_KERNEL
