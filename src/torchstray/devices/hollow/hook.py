"""Decides, for each operator, whether it runs or is skipped.

Small work runs, on stand-ins where it reads a hollow tensor. So does light work on real values, up to a limit
on memory: that keeps indices, masks, labels and a prepared data set true. All else is skipped.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import backing_storages, dense_storage, storage_dict
from torchstray.compat.operators import (
    OperatorMode,
    describe,
    dispatch_mode_entered,
    has_meta_kernel,
)
from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.hollow.checks import DtypeChecks, has_bad_index, may_come_from_stand_ins
from torchstray.devices.hollow.layouts import Layouts, Results, map_tensors
from torchstray.devices.hollow.operators import Traits, traits_of
from torchstray.devices.hollow.pages import LARGE, new_seed
from torchstray.devices.hollow.reading import StandInReads
from torchstray.devices.hollow.skipping import skip
from torchstray.devices.hollow.special_cases import MOST_MADE_UP, SPECIAL_CASES, as_dense_product
from torchstray.devices.hollow.stand_ins import readable
from torchstray.devices.operator_hook import OperatorCall, OperatorHook, Proceed, Stage
from torchstray.devices.placement import tensors_in
from torchstray.state.tags import CPU
from torchstray.state.values import STAND_IN, Hollow, hollow_of, set_values, values_in

_MOST_REAL_FLOATS = 2**21
_MOST_REAL_INTEGERS = 2**24
_MOST_READ = 2**26
"""Elements of one real operand, such as a data set whose mean is taken."""
_REAL_BYTES = 384 * 2**20
"""For all the large results that have real values."""
_MOST_BYTES_RUN = 2**30
"""Of the operands of an operator that cannot be skipped."""
_CHARGE = "_torchstray_real_bytes"


class _Allowance:
    left = _REAL_BYTES


class _Charge:
    """It is an attribute of a storage, and so gives its bytes back when that dies."""

    def __init__(self, allowance: _Allowance, size: int) -> None:
        self._allowance, self._size = allowance, size
        allowance.left -= size

    def __del__(self) -> None:
        self._allowance.left += self._size


class HollowHook(OperatorHook):
    stage = Stage.COMPUTE
    is_always_on = True

    def __init__(self, reads: StandInReads) -> None:
        self._reads = reads
        self._layouts = Layouts()
        self._dtypes = DtypeChecks()
        self._allowance = _Allowance()

    def run(self, call: OperatorCall, proceed: Proceed) -> Any:
        traits = traits_of(call.operator)
        if traits.passes:
            return proceed(call)
        if traits.name.startswith("_foreach_") and describe(call.operator).composite:
            return self._run_in_parts(call)
        storages = [dense_storage(tensor) for tensor in call.inputs]
        if None in storages or not _makes_dense_tensors(call.kwargs):
            dense = as_dense_product(call, traits)
            return self.run(dense, proceed) if dense else _run_as_it_is(call, traits)
        if traits.may_need_gpu:
            return self._run_or_skip(call, traits, storages)
        return self._run_dense(call, traits, storages)

    def _run_or_skip(self, call: OperatorCall, traits: Traits, storages: Sequence[Any]) -> Any:
        """An operator that cannot run here still has results if it has a fake kernel."""
        try:
            return self._run_dense(call, traits, storages)
        except (NotImplementedError, NotSimulatedError):
            if call.device is CPU or (results := self._results_of(call, traits)) is None:
                raise
            return skip(call, traits, results)

    def _run_dense(self, call: OperatorCall, traits: Traits, storages: Sequence[Any]) -> Any:
        if traits.ignores_values or not any(map(values_in, storages)):
            return self._run_on_real_values(call, traits)
        if traits.name == "_local_scalar_dense":
            self._reads.note()
        if special_case := SPECIAL_CASES.get(traits.name):
            return special_case(call, lambda other: self._run_on_stand_ins(other, traits))
        return self._run_on_stand_ins(call, traits)

    def _run_on_real_values(self, call: OperatorCall, traits: Traits) -> Any:
        read = () if traits.ignores_values else call.inputs[traits.gathers :]
        most_read = max([tensor.numel() for tensor in read], default=0)
        if most_read < LARGE and _cannot_grow(call, traits):
            return call.operator(*call.args, **call.kwargs)
        results = self._results_of(call, traits)
        if results is None or self._can_be_real(call, traits, results, most_read):
            result = call.operator(*call.args, **call.kwargs)
            if results and results.largest and results.largest.elements >= LARGE:
                self._charge(result)
            return result
        return self._skip(call, traits, results)

    def _can_be_real(self, call: OperatorCall, traits: Traits, results: Results, most_read: int) -> bool:
        if most_read >= (LARGE if traits.is_heavy else _MOST_READ):
            return False
        if any(target.numel() > _most_real(target.dtype) for target in traits.targets_of(call)):
            return False
        made = results.largest
        if made is None or made.elements < LARGE:
            return True
        # Weights begin as `empty`, and made-up images as random numbers.
        is_bulk = traits.leaves_unfilled or (traits.is_random_factory and len(made.shape) > 2)
        if made.dtype.is_floating_point and (traits.is_heavy or is_bulk):
            return False
        return made.elements <= _most_real(made.dtype) and made.size <= self._allowance.left

    def _charge(self, result: Any) -> None:
        for tensor in tensors_in((result,)):
            for storage in backing_storages(tensor):
                storage_dict(storage)[_CHARGE] = _Charge(self._allowance, storage.nbytes())

    def _run_on_stand_ins(self, call: OperatorCall, traits: Traits) -> Any:
        targets = traits.targets_of(call) if traits.written else ()
        is_small = all(tensor.numel() < LARGE for tensor in call.inputs) and not any(map(_is_hollow, targets))
        if is_small and _cannot_grow(call, traits):
            return self._compute(call, traits, targets)
        results = self._results_of(call, traits)
        if results is None:
            is_composite = not is_small and not traits.has_dynamic_shape and describe(call.operator).composite
            if is_composite:
                return self._run_in_parts(call)
            _refuse_if_too_large(call, traits)
            return self._compute(call, traits, targets)
        if is_small and (results.largest is None or results.largest.elements < LARGE):
            return self._compute(call, traits, targets)
        return self._skip(call, traits, results)

    def _compute(self, call: OperatorCall, traits: Traits, targets: Sequence[Tensor]) -> Any:
        """Run the real kernel on values that are not all real."""

        def operand(tensor: Tensor) -> Tensor:
            is_read = tensor.numel() <= MOST_MADE_UP and not any(tensor is target for target in targets)
            return readable(tensor) if is_read else tensor

        has_hollow = any(map(_is_hollow, call.inputs))
        args, kwargs = (
            map_tensors(operand, call.args, call.kwargs) if has_hollow else (call.args, call.kwargs)
        )
        try:
            result = call.operator(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            if may_come_from_stand_ins(error, call) and (results := self._results_of(call, traits)):
                return skip(call, traits, results)
            raise
        for tensor in tensors_in((result, targets)):
            _mark_as_stand_in(tensor)
            if traits.is_partial and tensor.is_floating_point() and tensor.numel() < LARGE:
                tensor.nan_to_num_(1.0, 1.0, -1.0)
        return result

    def _skip(self, call: OperatorCall, traits: Traits, results: Results) -> Any:
        self._dtypes.check(call, traits)
        if has_bad_index(traits.name, call):
            call.operator(*call.args, **call.kwargs)  # It raises the real error.
        return skip(call, traits, results)

    def _results_of(self, call: OperatorCall, traits: Traits) -> Results | None:
        return self._layouts.results_of(call, numbers_matter=not (traits.is_pointwise or traits.written))

    def _run_in_parts(self, call: OperatorCall) -> Any:
        """Run a kernel that only calls other operators. The other hooks have seen it as a whole."""
        composite: Any = describe(call.operator).composite
        with dispatch_mode_entered(_Parts(self, call)):
            return composite(*call.args, **call.kwargs)


class _Parts(OperatorMode):
    def __init__(self, hook: HollowHook, whole: OperatorCall) -> None:
        super().__init__()
        self._hook, self._whole = hook, whole

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in((*args, *kwargs.values()))
        part = replace(self._whole, operator=func, args=args, kwargs=kwargs, inputs=inputs)
        return self._hook.run(part, lambda _: func(*args, **kwargs))


def _makes_dense_tensors(kwargs: Mapping[str, Any]) -> bool:
    if "device" not in kwargs:
        return True
    return kwargs["device"] in (None, CPU) and kwargs.get("layout") in (None, torch.strided)


def _refuse_if_too_large(call: OperatorCall, traits: Traits) -> None:
    """Running it for real could take all of this machine's memory."""
    size = sum(tensor.nbytes for tensor in call.inputs)
    if size > _MOST_BYTES_RUN and (traits.has_dynamic_shape or not has_meta_kernel(call.operator)):
        raise NotSimulatedError.for_lack_of(
            f"{call.operator} on {size / 2**30:.0f} GiB in a dry run, for want of its results' shapes. "
            "Use a smaller batch, or give the operator a kernel with `torch.library.register_fake`"
        )


def _run_as_it_is(call: OperatorCall, traits: Traits) -> Any:
    """For sparse, nested and meta tensors. A hollow operand then reads as zeros."""
    result = call.operator(*call.args, **call.kwargs)
    if any(values_in(storage) for tensor in call.inputs for storage in backing_storages(tensor)):
        for tensor in tensors_in((result,)):
            _mark_as_stand_in(tensor)
        for target in traits.targets_of(call):
            if hollow := hollow_of(target):
                set_values(backing_storages(target)[0], Hollow(hollow.range, new_seed()))
    return result


def _cannot_grow(call: OperatorCall, traits: Traits) -> bool:
    """Whether the results are plainly no larger than the operands, so that no meta kernel need be asked."""
    if traits.is_pointwise:
        return len({tensor.shape for tensor in call.inputs if tensor.dim()}) <= 1
    return traits.keeps_size


def _most_real(dtype: torch.dtype) -> int:
    return _MOST_REAL_FLOATS if dtype.is_floating_point or dtype.is_complex else _MOST_REAL_INTEGERS


def _is_hollow(tensor: Tensor) -> bool:
    return isinstance(values_in(tensor.untyped_storage()), Hollow)


def _mark_as_stand_in(tensor: Tensor) -> None:
    for storage in backing_storages(tensor):
        if values_in(storage) is None:
            set_values(storage, STAND_IN)
