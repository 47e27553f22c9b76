"""One mismatch under investigation."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from torchstray.analysis.history import Creation, History, history_in, history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.scopes import failing_node
from torchstray.analysis.spelling import device_code
from torchstray.analysis.stack import is_installed, receivers, user_frame, user_location
from torchstray.compat.frames import is_internal
from torchstray.compat.storage import memory_of
from torchstray.devices.events import Mismatch
from torchstray.diagnose.findings import finding_at, first_line
from torchstray.diagnose.watches.live_objects import LiveObjects
from torchstray.diagnose.watches.moves import MoveWatch
from torchstray.report.finding import Finding, Location, Severity

Memory = UntypedStorage | Tensor


class MismatchContext:
    """The candidates for blame: the misplaced tensors, their sources, and the calls that made those."""

    def __init__(
        self, mismatch: Mismatch, stack: list[FrameType], live_objects: LiveObjects, moves: MoveWatch
    ) -> None:
        self.original = mismatch
        """As the device saw it."""
        self.mismatch = mismatch = _lowest_gpu_is_wrong(mismatch)
        """The same, except that between two GPUs the tensors on the lower one count as misplaced."""
        self.stack = stack
        self.live_objects = live_objects
        self.moves = moves
        self.target: torch.device = mismatch.device
        self.source: torch.device = next((each.device for each in mismatch.misplaced), torch.device("cpu"))
        self.used_at = user_location(iter(stack))
        self.evidence: dict[str, Any] = {"used_at": self.used_at, "raises": first_line(mismatch.error)}
        self.explained: list[Memory] = []
        """What the explainers have named as a cause."""
        self.is_excused = False
        """Whether a candidate needs no new finding: it has one, or is marked with `torchstray.ignore`."""
        tensors = [operand.tensor for operand in mismatch.misplaced]
        memories = [
            *map(memory_of, tensors),
            *(source for t in tensors for source in history_of(t).live_sources),
        ]
        self._candidates: dict[int, Memory] = {id(memory): memory for memory in memories}
        self.creations: list[Creation] = list(
            dict.fromkeys(each for t in tensors for each in history_of(t).creations)
        )

    @property
    def is_open(self) -> bool:
        return bool(self._candidates or self.creations)

    @property
    def wants_host(self) -> bool:
        """Whether the call needs on the CPU what is on the device, as `numpy()` does."""
        return self.target.type == "cpu" and self.source.type != "meta"

    def candidates(self) -> Iterator[Memory]:
        """The memory that is still unexplained, nearest to the failing call first."""
        return (memory for memory in list(self._candidates.values()) if id(memory) in self._candidates)

    def close(self, memory: Memory) -> None:
        """Mark it as explained, with all that it came from and all that came of it."""
        self.explained.append(memory)
        history = history_for(memory)
        derived = [
            other
            for other in self._candidates.values()
            if any(source is memory for source in history_for(other).live_sources)
        ]
        for explained in (memory, *history.live_sources, *derived):
            self._candidates.pop(id(explained), None)
        self.creations = [creation for creation in self.creations if creation not in history.creations]

    def forget(self, memory: Memory) -> None:
        """Mark it as explained, but not what it came from."""
        del self._candidates[id(memory)]

    def close_all(self) -> None:
        """Mark everything as explained."""
        self._candidates, self.creations = {}, []

    def device_code(self, location: Location | None) -> str:
        """How code at `location` can name the device on which the call was meant to run."""
        return device_code(self.target, location or self.used_at, self.stack)

    def error(self, location: Location | None, **fields: Any) -> Finding:
        return finding_at(location or self.used_at, severity=Severity.ERROR, **fields, **self.evidence)

    def path_of(self, module: nn.Module, attribute: str) -> str:
        paths = (
            reference.path
            for model in self.models()
            for reference in model.modules
            if reference.value is module
        )
        return f"{next(paths, '')}.{attribute}".lstrip(".")

    @cached_property
    def user_frames(self) -> list[FrameType]:
        """The frames outside torch, outermost first."""
        return [frame for frame in reversed(self.stack) if not is_internal(frame.f_code.co_filename)]

    @cached_property
    def own_frames(self) -> list[FrameType]:
        """Those of `user_frames` that are in no installed library."""
        return [frame for frame in self.user_frames if not is_installed(frame.f_code.co_filename)]

    @cached_property
    def running_call(self) -> ast.Call | None:
        """The call that the user's innermost line is making."""
        frame = user_frame(self.stack)
        node = failing_node(frame) if frame else None
        return node if isinstance(node, ast.Call) else None

    @cached_property
    def running_modules(self) -> list[nn.Module]:
        """The modules whose methods are running, outermost first."""
        return receivers(self.stack, nn.Module)

    def models(self) -> Iterator[ModelIndex]:
        """The models to search: whole ones, which give the longest paths, then those on the stack."""
        running = self.running_modules
        models = self.live_objects.models()
        is_running = {id(module) for module in running}
        models.sort(
            key=lambda model: all(id(reference.value) not in is_running for reference in model.modules)
        )
        covered = {id(reference.value) for model in models for reference in model.modules}
        yield from (ModelIndex(module) for module in running[:1] if id(module) not in covered)
        yield from models
        yield from (ModelIndex(module) for module in running[1:] if id(module) not in covered)


def _lowest_gpu_is_wrong(mismatch: Mismatch) -> Mismatch:
    """Between two GPUs, take the lower for the wrong one: tensors land on cuda:0 by accident."""
    misplaced = next((each.device for each in mismatch.misplaced), mismatch.device)
    if misplaced.type != mismatch.device.type or (misplaced.index or 0) <= (mismatch.device.index or 0):
        return mismatch
    others = tuple(each for each in mismatch.operands if each.device == mismatch.device)
    return replace(mismatch, misplaced=others, device=misplaced) if others else mismatch


def history_for(memory: Memory) -> History:
    return history_in(memory) if isinstance(memory, UntypedStorage) else History()
