"""Torch's operators as the dispatcher sees them. None of this has a public API."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

_Key = torch._C.DispatchKey
_COMPOSITE_KEYS = (
    _Key.CompositeExplicitAutogradNonFunctional,
    _Key.CompositeExplicitAutograd,
    _Key.CompositeImplicitAutograd,
)

pack_padded_sequence = torch._pack_padded_sequence
pad_packed_sequence = torch._pad_packed_sequence
pad_sequence = torch._C._nn.pad_sequence
"""What a function mode is handed for the public functions of these names."""

nested_from_tensors = torch._nested_tensor_from_tensor_list
NESTED_FROM_SIZES = (torch._nested_view_from_buffer, torch._nested_from_padded)
"""A strided nested tensor keeps the sizes of its parts on the CPU. These take them after the values."""

map_leaves = tree_map
"""Applies a function to each value in an operator's arguments or results, and keeps their containers."""

foreach_copy_ = torch._foreach_copy_
"""`copy_` for lists of tensors, which may cross devices as that does."""

is_deterministic_mode_on = torch._C._get_deterministic_algorithms
"""`torch.are_deterministic_algorithms_enabled`, quick enough to ask before each call."""

PROFILER_MARKS = (
    torch.ops.profiler._record_function_enter_new,
    torch.ops.profiler._record_function_exit._RecordFunction,
)
"""What `record_function` calls, which every optimizer's `step` and `zero_grad` use."""

RECURRENT_OVERLOADS = tuple(
    f"{layer}.{overload}"
    for layer in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for overload in ("input", "data")
)
"""The aten operators that run a whole recurrent layer, on a padded and on a packed sequence."""

SHAPES_AS_TENSORS = (
    torch._shape_as_tensor,
    torch.Tensor._nested_tensor_size,
    torch.Tensor._nested_tensor_strides,
    torch.Tensor._nested_tensor_storage_offsets,
)
"""They describe a tensor in another, which is on the CPU wherever the first is."""


@dataclass(frozen=True)
class SchemaArgument:
    """One parameter in an operator's schema."""

    name: str
    written: bool = False
    keyword_only: bool = False


@dataclass(frozen=True)
class Operator:
    namespace: str
    name: str
    """With its overload, as in `add.Tensor`."""
    formals: tuple[SchemaArgument, ...]
    results: int
    composite: Callable[..., Any] | None
    """Runs the kernel that calls other operators, if that is the kernel that a CPU run uses."""


class OperatorMode(TorchDispatchMode):
    """A dispatch mode that does not pay for dynamo."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator under the mode imports torch._dynamo, which takes seconds.
        return False


push_dispatch_mode = torch._C._push_on_torch_dispatch_stack
"""Unlike a `with` block it sets no global flag, so it is safe in threads and libraries do not notice it."""


def pop_dispatch_mode(mode: OperatorMode) -> None:
    """Leave `mode`. Modes that were entered later and never left stay entered."""
    top = torch._C._pop_torch_dispatch_stack(None)
    if top is not mode:
        pop_dispatch_mode(mode)
        push_dispatch_mode(top)


@contextmanager
def dispatch_mode_entered(mode: OperatorMode) -> Iterator[None]:
    push_dispatch_mode(mode)
    try:
        yield
    finally:
        pop_dispatch_mode(mode)


def is_fake(value: object) -> bool:
    return type(value) is torch._subclasses.FakeTensor


def is_faking() -> bool:
    """Whether a FakeTensorMode will get the operators that we pass on."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def defaults_of(overload: Any) -> tuple[tuple[str, Any], ...]:
    return tuple(
        (each.name, each.default_value) for each in overload._schema.arguments if each.has_default_value()
    )


def has_cpu_kernel(overload: Any) -> bool:
    return bool(torch._C._dispatch_has_computed_kernel_for_dispatch_key(overload.name(), "CPU"))


def has_meta_kernel(overload: Any) -> bool:
    return any(map(overload.has_kernel_for_dispatch_key, (_Key.Meta, *_COMPOSITE_KEYS)))


def returns_anything(overload: Any) -> bool:
    return bool(overload._schema.returns)


def returns_tensors(overload: Any) -> bool:
    return any("Tensor" in str(result.type) for result in overload._schema.returns)


def has_own_dispatch(types: Iterable[Any]) -> bool:
    """Whether one of `types` has a `__torch_dispatch__`. For `detach`, torch lists plain tensors too."""
    return any(kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl for kind in types)


def is_operator(func: object) -> bool:
    """Whether `func` is one overload of an operator, which is what a dispatch mode calls."""
    return isinstance(func, torch._ops.OpOverload)


def takes_functions(func: object) -> bool:
    """Whether it is an operator like `cond` or `flex_attention`, which refuses to run under our mode."""
    return isinstance(func, torch._ops.HigherOrderOperator)


@cache
def describe(overload: Any) -> Operator:
    """What there is to know of an `OpOverload`, which is what a dispatch mode is handed."""
    namespace, _, name = overload.name().partition("::")
    formals = tuple(
        SchemaArgument(
            formal.name, formal.alias_info is not None and formal.alias_info.is_write, formal.kwarg_only
        )
        for formal in overload._schema.arguments
    )
    return Operator(namespace, name, formals, len(overload._schema.returns), _composite_kernel(overload))


def arguments_by_name(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call of an `OpOverload`, with its defaults and without its `out` tensors."""
    return {
        name: args[index] if index < len(args) else kwargs.get(name, default)
        for index, (name, default) in enumerate(_defaults(overload))
    }


@cache
def _defaults(overload: Any) -> tuple[tuple[str, Any], ...]:
    formals = overload._schema.arguments
    return tuple((formal.name, formal.default_value) for formal in formals if not formal.is_out)


def _composite_kernel(overload: Any) -> Callable[..., Any] | None:
    # `prim::device` and the like have a schema, but the dispatcher has never heard of them.
    if not torch._C._dispatch_has_kernel(overload.name()) or overload.has_kernel_for_dispatch_key(_Key.CPU):
        return None
    key = next(filter(overload.has_kernel_for_dispatch_key, _COMPOSITE_KEYS), None)
    return None if key is None else partial(overload._op_dk, key)


def convolves_with_mkldnn(values: Mapping[str, Any]) -> bool:
    """Whether the CPU hands a call of `aten.convolution`, with these arguments, to MKLDNN."""
    names = (
        "input",
        "weight",
        "bias",
        "stride",
        "padding",
        "dilation",
        "transposed",
        "output_padding",
        "groups",
    )
    return torch._C._select_conv_backend(*(values[name] for name in names)).name.startswith("Mkldnn")


def load_meta_kernels() -> None:
    """Import what the first meta kernel would.

    That import leaves its callers' frames in a cycle, which keeps their tensors until the collector runs.
    """
    import torch._dynamo  # noqa: F401
