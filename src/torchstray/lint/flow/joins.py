"""One value that stands for either of two, where paths meet."""

from collections.abc import Iterable
from dataclasses import replace

from torchstray.lint.flow.values import (
    SOME_DIMS,
    UNKNOWN,
    Const,
    Container,
    Data,
    Device,
    Layer,
    Plain,
    Value,
    is_none,
    is_number,
    is_text,
)

MAX_ITEMS = 64
"""A container stands for no more items than this, so that doubling one in a loop costs nothing."""


def join_all(values: Iterable[Value]) -> Value:
    result: Value | None = None
    for value in values:
        result = value if result is None else join(result, value)
    return UNKNOWN if result is None else result


def join(a: Value, b: Value) -> Value:
    if a is b:
        return a
    if type(a) is Data:
        return _join_data(a, b) if type(b) is Data else _data_or_other(a, b)
    if type(b) is Data:
        return _data_or_other(b, a)
    if is_none(a) or is_none(b):
        return b if is_none(a) else a
    if type(a) is Container and type(b) is Container:
        return _join_containers(a, b)
    if type(a) is Layer and type(b) is Layer:
        state = a.stateful or b.stateful or (False if a.stateful is b.stateful is False else None)
        registered = a.registered and b.registered
        return Layer(a.name, stateful=state, parts=[a, b], registered=registered, holder=a.holder or b.holder)
    return _join_others(a, b)


def _join_others(a: Value, b: Value) -> Value:
    if is_number(a) and is_number(b):
        return Plain.NUMBER
    if is_text(a) and is_text(b):
        return Plain.TEXT
    if type(a) is Device and type(b) is Device and a.name != b.name:
        return replace(a, name=None)
    for kind in (Layer, Container, Device):
        if type(a) is kind or type(b) is kind:
            return a if type(a) is kind else b
    return UNKNOWN if isinstance(a, Const | Plain) or isinstance(b, Const | Plain) else a


def _data_or_other(data: Data, other: Value) -> Value:
    if is_none(other):
        return data if data.optional or data is UNKNOWN else replace(data, optional=True)
    if isinstance(other, Const | Plain):
        return replace(data, mixed=True) if data.tensor or data.on_model_device else data
    return data if data.tensor else other


def _join_data(a: Data, b: Data) -> Data:
    # `if x.is_cuda: mask = mask.cuda()` moves it whenever that is needed.
    sources = (a.sources | b.sources) - a.moved - b.moved
    first, second = (a, b) if (bool(a.sources), a.tensor) >= (bool(b.sources), b.tensor) else (b, a)
    if first.on_model_device and not sources:
        result = Data(
            a.tensor and b.tensor, True, optional=a.optional or b.optional, mixed=a.mixed or b.mixed
        )
        result.evidence = min(a.evidence, b.evidence)
        return result
    if not first.tensor and not sources:
        return second if second.on_model_device else first
    dims = first.dims
    if a.tensor and b.tensor and a.dims != b.dims and bool(a.sources) == bool(b.sources):
        # A value that stands in for a 0-dim one is taken to be 0-dim, unless it is known not to be.
        dims = 0 if not (a.dims or b.dims) else None if None in (a.dims, b.dims) else SOME_DIMS
    if first.role and second.tensor and not second.role:
        first, second = second, first
    return replace(
        first,
        sources=sources,
        moved=a.moved | b.moved,
        on_model_device=(a.on_model_device or b.on_model_device) and not sources,
        dims=dims,
        conditional=a.conditional
        or b.conditional
        or second.on_model_device
        or (bool(dims) and 0 in (a.dims, b.dims)),
        made_on_cpu=a.made_on_cpu or b.made_on_cpu,
        empty=a.empty or b.empty,
        explicit_device=a.explicit_device or b.explicit_device,
        precise=a.precise or b.precise,
        optional=a.optional or b.optional,
        mixed=a.mixed or b.mixed or a.role is not b.role or not (second.tensor or second.on_model_device),
    )


def _join_containers(a: Container, b: Container) -> Container:
    if a.kind == b.kind == "tuple" and a.exact and b.exact and len(a.items) == len(b.items):
        items = [join(x, y) for x, y in zip(a.items, b.items, strict=True)]
        return Container("tuple", items, exact=True, holder=a.holder or b.holder)
    if a.holder and a.holder is b.holder and a.items and a.kind != "dict":
        a.items += [item for item in b.items if item not in a.items][: MAX_ITEMS - len(a.items)]
    if a.holder or b.holder:
        # Whatever is appended next must reach the container that the attribute holds.
        return a if a.holder and (a.items or not b.holder) else b
    return Container(a.kind, (a.items + b.items)[:MAX_ITEMS], (a.keys + b.keys)[:MAX_ITEMS])
