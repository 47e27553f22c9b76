"""Gives an operator's results without running it."""

from contextlib import suppress
from typing import Any

from torch import Tensor

from torchstray.compat.backing import untyped_storage
from torchstray.devices.hollow import ranges
from torchstray.devices.hollow.layouts import Operand, Results
from torchstray.devices.hollow.operators import Traits
from torchstray.devices.hollow.pages import LARGE, Layout, make_hollow, new_seed
from torchstray.devices.hollow.pointwise import pointwise_range
from torchstray.devices.hollow.stand_ins import made_up, made_up_in
from torchstray.devices.operator_hook import OperatorCall
from torchstray.state.values import STAND_IN, Hollow, Range, set_values, values_in

_COPYING = {"_to_copy": 0, "clone": 0, "copy": 1}
"""The position of the tensor whose values they keep."""


def skip(call: OperatorCall, traits: Traits, results: Results) -> Any:
    """Make up the new results, and note what the call would have written."""
    skipped = _SkippedCall(call, traits)
    result = skipped.built(results.structure)
    if traits.written:
        for target in traits.targets_of(call):
            skipped.write_to(target)
    return result


class _SkippedCall:
    def __init__(self, call: OperatorCall, traits: Traits) -> None:
        self._call = call
        self._traits = traits
        self._made = 0

    def built(self, structure: Any) -> Any:
        if type(structure) is Layout:
            self._made += 1
            return made_up(structure, self._values(structure, self._made - 1))
        if type(structure) is Operand:
            target = self._call.inputs[structure.position]
            if (layout := structure.resized) and layout.elements >= LARGE:
                make_hollow(target, layout, ranges.by_default(layout))
            elif layout:
                target.resize_(layout.shape)
            return target
        if isinstance(structure, list | tuple):
            return type(structure)(map(self.built, structure))
        return structure

    def write_to(self, target: Tensor) -> None:
        storage = untyped_storage(target)
        layout = Layout(target.dtype, target.shape, target.stride(), target.numel())
        old, size = values_in(storage), storage.nbytes() // target.element_size()
        if size >= LARGE or isinstance(old, Hollow):
            new = self._values(layout, 0)
            if layout.elements < size and not (isinstance(old, Hollow) and not old.is_filled):
                before = old.range if isinstance(old, Hollow) else ranges.range_of(target)
                new = Hollow(ranges.union([before, new.range]), new_seed())
            set_values(storage, new)
            return
        if self._traits.overwrites:
            dense = Layout(target.dtype, (layout.elements,), (1,), layout.elements)
            target.copy_(made_up_in(dense, self._values(layout, 0).range).view(target.shape))
        set_values(storage, STAND_IN)

    def _values(self, layout: Layout, position: int) -> Hollow:
        if (source := _COPYING.get(self._traits.name)) is not None:
            copied = self._call.args[source]
            values = values_in(untyped_storage(copied)) if isinstance(copied, Tensor) else None
            if isinstance(values, Hollow):
                return values
            if values is None and isinstance(copied, Tensor):
                return Hollow(self._range(layout, position), new_seed(), copies_real_values=True)
        return Hollow(self._range(layout, position), new_seed(), not self._traits.leaves_unfilled)

    def _range(self, layout: Layout, position: int) -> Range:
        call, traits = self._call, self._traits
        if call.in_backward and layout.dtype.is_floating_point:
            return ranges.GRADIENTS
        if traits.is_pointwise:
            return pointwise_range(call) or ranges.by_default(layout)
        if rule := ranges.RULES.get(traits.name):
            # A rule is written for the usual overloads, and another may name its arguments differently.
            with suppress(LookupError, ValueError, TypeError):
                return rule(traits.values_of(call), layout, position)
        return ranges.by_default(layout)
