"""From a device error's traceback to the mismatch that a simulation would have reported."""

import ast
import inspect
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from types import FrameType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchstray.analysis.graph import Graph
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.scopes import Scope, failing_node, is_a
from torchstray.analysis.stack import receiver_of, receivers, variables_of
from torchstray.compat.frames import is_internal
from torchstray.compat.storage import memory_of
from torchstray.postmortem.messages import ErrorKind, ParsedError
from torchstray.postmortem.operand_sources import OperandSource, SourceReader, name_of
from torchstray.state.tags import CPU, device_of

META = torch.device("meta")


class FailedCall:
    """`source` is the device on which something was left, and `target` the one on which the program runs.

    They are the same if nothing was left anywhere.
    """

    def __init__(self, parsed: ParsedError, stack: list[FrameType]) -> None:
        self.parsed = parsed
        self.stack = stack
        self.modules = receivers(stack, nn.Module)
        self._steps = [(frame, node) for frame in stack if (node := failing_node(frame)) is not None]
        self.source, self.target = self._sides()

    @property
    def operation(self) -> str:
        """As the innermost line outside torch spells it."""
        for frame, node in self._steps:
            if not is_internal(frame.f_code.co_filename) and isinstance(node, ast.expr):
                return name_of(getattr(node, "func", node)) or ast.unparse(node)
        return self.stack[0].f_code.co_name

    def causes(self) -> list[OperandSource]:
        """What was on the wrong device, traced back as far as the stack and the source allow."""
        if self.parsed.kind is ErrorKind.GRADIENT:
            return self._misplaced([OperandSource(device_of(leaf), leaf) for leaf in self._leaves()])
        depth, operands = self._next_misplaced(0)
        traced = [cause for operand in operands for cause in self._traced(operand, depth)]
        return traced or self._misplaced(list(self._strays_by_name()))

    def _next_misplaced(self, start: int) -> tuple[int, list[OperandSource]]:
        """Those of the first line from `start` outwards that has any. Only torch's lines are passed over."""
        for depth in range(start, len(self._steps)):
            operands = self._misplaced(self._operands(depth, self.source))
            if operands or not is_internal(self._steps[depth][0].f_code.co_filename):
                return depth, operands
        return start, []

    def _operands(self, depth: int, source: torch.device | None) -> list[OperandSource]:
        frame, node = self._steps[depth]
        with_indices = self.parsed.kind is ErrorKind.INDEX
        return SourceReader(Scope.of(frame), source).operands(node, with_indices=with_indices)

    def _misplaced(self, operands: list[OperandSource]) -> list[OperandSource]:
        """A scalar may stay on the CPU, so it is a suspect only if there is no other."""
        misplaced = [operand for operand in operands if operand.device == self.source]
        misplaced = [
            operand for operand in misplaced if not (operand.site and is_internal(operand.site.file))
        ]
        larger = [operand for operand in misplaced if operand.tensor is None or operand.tensor.dim()]
        return larger if larger and self.source == CPU else misplaced

    def _traced(self, operand: OperandSource, depth: int) -> list[OperandSource]:
        """Follow a tensor to its assignment, and from an argument to the caller's line."""
        if operand.tensor is None or self._is_state(operand.tensor):
            return [operand]
        frame, _ = self._steps[depth]
        if not is_internal(frame.f_code.co_filename):
            earlier = SourceReader(Scope.of(frame), self.source).traced_back(operand)
            # Outside a model, a new tensor is an input, and is best called by the name of its variable.
            if earlier != [operand] and (self.modules or not any(each.site for each in earlier)):
                return [
                    found for each in earlier for found in self._traced(replace(each, variable=None), depth)
                ]
            if not _is_passed_to(frame, operand.tensor):
                return [operand]
        depth, given = self._next_misplaced(depth + 1)
        same = [each for each in given if each.tensor is not None and _share(each.tensor, operand.tensor)]
        return [found for each in same[:1] or given for found in self._traced(each, depth)] or [operand]

    def _is_state(self, tensor: Tensor) -> bool:
        return any(index.references_to(memory_of(tensor)) for index in self._holders)

    @cached_property
    def _holders(self) -> list[ModelIndex]:
        states = [vars(optimizer).get("state") for optimizer in receivers(self.stack, Optimizer)]
        return [ModelIndex(holder) for holder in (*self.modules[:1], *self.modules[-1:], *states)]

    def _leaves(self) -> list[Tensor]:
        internal = (frame for frame in self.stack if is_internal(frame.f_code.co_filename))
        variables = [list(variables_of(frame).values()) for frame in internal]
        return Graph.behind(reference.value for reference in ModelIndex(variables).tensors).leaves

    def _strays_by_name(self) -> Iterator[OperandSource]:
        """With no source, as at a prompt: what the innermost module holds under a name that its code uses."""
        frame = next((frame for frame in self.stack if is_a(receiver_of(frame), nn.Module)), None)
        if frame is not None and failing_node(frame) is None:
            for reference in ModelIndex(receiver_of(frame)).tensors:
                if str(reference.attribute.key) in frame.f_code.co_names:
                    yield OperandSource(device_of(reference.value), reference.value)

    def _sides(self) -> tuple[torch.device, torch.device]:
        involved = self._involved()
        if self.parsed.kind is ErrorKind.NO_VALUES:
            others = (device for device in involved if device != META)
            return META, META if self._runs_on_meta() else next(others, CPU)
        if self.parsed.kind is ErrorKind.NOT_ON_HOST:
            return involved[0], CPU
        if META in involved and not self._runs_on_meta():
            source = META
        elif CPU in involved or len(involved) < 2:
            source = CPU
        else:
            source = next(device for device in involved if device != self._model_device)
        return source, next((device for device in involved if device != source), source)

    def _involved(self) -> list[torch.device]:
        """The devices that the error names, completed from the tensors around it."""
        around = (
            operand.device for depth in range(len(self._steps)) for operand in self._operands(depth, None)
        )
        seen = [*filter(None, around), *filter(None, [self._model_device])]
        named = [
            next((each for each in seen if each.type == device.type), device)
            if device.index is None
            else device
            for device in self.parsed.devices
        ]
        is_complete = len(named) > 1 and self.parsed.kind is not ErrorKind.NO_VALUES
        return list(dict.fromkeys(named if is_complete else [*named, *seen]))

    @cached_property
    def _model_device(self) -> torch.device | None:
        """Where most of the running model is."""
        registered = self._holders[0].registered if self.modules else []
        counts = Counter(device_of(reference.value) for reference in registered)
        return max(counts, key=counts.__getitem__, default=None)

    def _runs_on_meta(self) -> bool:
        """Whether a model and its input were both put on meta, as in a check of shapes."""
        if not self.modules or self._model_device not in (META, None):
            return False
        entry = next(frame for frame in reversed(self.stack) if receiver_of(frame) is self.modules[0])
        inputs = [value for value in variables_of(entry).values() if not is_a(value, nn.Module)]
        return any(reference.value.is_meta for reference in ModelIndex(inputs).tensors)


def _share(tensor: Tensor, other: Tensor) -> bool:
    return memory_of(tensor) is memory_of(other)


def _is_passed_to(frame: FrameType, tensor: Tensor) -> bool:
    code, variables = frame.f_code, variables_of(frame)
    names, varargs, keywords = inspect.getargs(code)
    arguments = [variables.get(name) for name in (*names, varargs, keywords) if name]
    return bool(
        ModelIndex([each for each in arguments if not is_a(each, nn.Module)]).references_to(memory_of(tensor))
    )
