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
from torchstray.analysis.model_index import ModelIndex, memory_of
from torchstray.analysis.stack import receiver_of, receivers, variables_of
from torchstray.compat.frames import is_internal
from torchstray.postmortem.leads import OperandSource, Reader, name_of
from torchstray.postmortem.messages import ErrorKind, ParsedError
from torchstray.postmortem.scopes import Scope, is_a
from torchstray.postmortem.stopped import failing_node
from torchstray.state.tags import CPU, device_of

META = torch.device("meta")


class FailedCall:
    """`source` is the device on which something was left, and `target` the one on which the program runs.

    They are the same if nothing was left anywhere.
    """

    def __init__(self, complaint: ParsedError, stack: list[FrameType]) -> None:
        self.complaint = complaint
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
        if self.complaint.trouble is ErrorKind.GRADIENT:
            return self._misplaced([OperandSource(device_of(leaf), leaf) for leaf in self._leaves()])
        depth, leads = self._next_misplaced(0)
        traced = [cause for lead in leads for cause in self._traced(lead, depth)]
        return traced or self._misplaced(list(self._strays_by_name()))

    def _next_misplaced(self, start: int) -> tuple[int, list[OperandSource]]:
        """Those of the first line from `start` outwards that has any. Only torch's lines are passed over."""
        for depth in range(start, len(self._steps)):
            leads = self._misplaced(self._operands(depth, self.source))
            if leads or not is_internal(self._steps[depth][0].f_code.co_filename):
                return depth, leads
        return start, []

    def _operands(self, depth: int, source: torch.device | None) -> list[OperandSource]:
        frame, node = self._steps[depth]
        with_indices = self.complaint.trouble is ErrorKind.INDEX
        return Reader(Scope.of(frame), source).operands(node, with_indices=with_indices)

    def _misplaced(self, leads: list[OperandSource]) -> list[OperandSource]:
        """A scalar may stay on the CPU, so it is a suspect only if there is no other."""
        misplaced = [lead for lead in leads if lead.device == self.source]
        misplaced = [lead for lead in misplaced if not (lead.site and is_internal(lead.site.file))]
        larger = [lead for lead in misplaced if lead.tensor is None or lead.tensor.dim()]
        return larger if larger and self.source == CPU else misplaced

    def _traced(self, lead: OperandSource, depth: int) -> list[OperandSource]:
        """Follow a tensor to its assignment, and from an argument to the caller's line."""
        if lead.tensor is None or self._is_state(lead.tensor):
            return [lead]
        frame, _ = self._steps[depth]
        if not is_internal(frame.f_code.co_filename):
            earlier = Reader(Scope.of(frame), self.source).deepened(lead)
            # Outside a model, a new tensor is an input, and is best called by the name of its variable.
            if earlier != [lead] and (self.modules or not any(each.site for each in earlier)):
                return [
                    found for each in earlier for found in self._traced(replace(each, variable=None), depth)
                ]
            if not _is_passed_to(frame, lead.tensor):
                return [lead]
        depth, given = self._next_misplaced(depth + 1)
        same = [each for each in given if each.tensor is not None and _share(each.tensor, lead.tensor)]
        return [found for each in same[:1] or given for found in self._traced(each, depth)] or [lead]

    def _is_state(self, tensor: Tensor) -> bool:
        return any(inventory.references_to(memory_of(tensor)) for inventory in self._holders)

    @cached_property
    def _holders(self) -> list[ModelIndex]:
        states = [vars(optimizer).get("state") for optimizer in receivers(self.stack, Optimizer)]
        return [ModelIndex(holder) for holder in (*self.modules[:1], *self.modules[-1:], *states)]

    def _leaves(self) -> list[Tensor]:
        internal = (frame for frame in self.stack if is_internal(frame.f_code.co_filename))
        variables = [list(variables_of(frame).values()) for frame in internal]
        return Graph.behind(holding.value for holding in ModelIndex(variables).tensors).leaves

    def _strays_by_name(self) -> Iterator[OperandSource]:
        """With no source, as at a prompt: what the innermost module holds under a name that its code uses."""
        frame = next((frame for frame in self.stack if is_a(receiver_of(frame), nn.Module)), None)
        if frame is not None and failing_node(frame) is None:
            for holding in ModelIndex(receiver_of(frame)).tensors:
                if str(holding.attribute.key) in frame.f_code.co_names:
                    yield OperandSource(device_of(holding.value), holding.value)

    def _sides(self) -> tuple[torch.device, torch.device]:
        involved = self._involved()
        if self.complaint.trouble is ErrorKind.NO_VALUES:
            others = (device for device in involved if device != META)
            return META, META if self._runs_on_meta() else next(others, CPU)
        if self.complaint.trouble is ErrorKind.NOT_ON_HOST:
            return involved[0], CPU
        if META in involved and not self._runs_on_meta():
            source = META
        elif CPU in involved or len(involved) < 2:
            source = CPU
        else:
            source = next(device for device in involved if device != self._home)
        return source, next((device for device in involved if device != source), source)

    def _involved(self) -> list[torch.device]:
        """The devices that the error names, completed from the tensors around it."""
        around = (lead.device for depth in range(len(self._steps)) for lead in self._operands(depth, None))
        seen = [*filter(None, around), *filter(None, [self._home])]
        named = [
            next((each for each in seen if each.type == device.type), device)
            if device.index is None
            else device
            for device in self.complaint.devices
        ]
        is_complete = len(named) > 1 and self.complaint.trouble is not ErrorKind.NO_VALUES
        return list(dict.fromkeys(named if is_complete else [*named, *seen]))

    @cached_property
    def _home(self) -> torch.device | None:
        """Where most of the running model is."""
        registered = self._holders[0].registered if self.modules else []
        counts = Counter(device_of(holding.value) for holding in registered)
        return max(counts, key=counts.__getitem__, default=None)

    def _runs_on_meta(self) -> bool:
        """Whether a model and its input were both put on meta, as in a check of shapes."""
        if not self.modules or self._home not in (META, None):
            return False
        entry = next(frame for frame in reversed(self.stack) if receiver_of(frame) is self.modules[0])
        inputs = [value for value in variables_of(entry).values() if not is_a(value, nn.Module)]
        return any(holding.value.is_meta for holding in ModelIndex(inputs).tensors)


def _share(tensor: Tensor, other: Tensor) -> bool:
    return memory_of(tensor) is memory_of(other)


def _is_passed_to(frame: FrameType, tensor: Tensor) -> bool:
    code, variables = frame.f_code, variables_of(frame)
    names, varargs, keywords = inspect.getargs(code)
    arguments = [variables.get(name) for name in (*names, varargs, keywords) if name]
    return bool(
        ModelIndex([each for each in arguments if not is_a(each, nn.Module)]).references_to(memory_of(tensor))
    )
