"""The observer that writes each tensor's `History` as a simulation runs."""

import ast
import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType

from torch import Tensor, nn

from torchstray.analysis.history import Creation, History, Values, history_in, history_of
from torchstray.analysis.placing import device_given_by
from torchstray.analysis.source import dropped_move_at, statement_at
from torchstray.analysis.stack import Phase, current_phase, frames, location_of, receiver_of
from torchstray.compat.frames import caller_frame
from torchstray.compat.storage import storage_of
from torchstray.devices.events import Observer, Transfer
from torchstray.report.finding import Location
from torchstray.rules.names import UPLOADS
from torchstray.state.tags import CPU, device_of, site_of

# A running total on the CPU has ever more ancestors, and memory must stay flat.
_MOST_SOURCES = 8
_MOST_CREATIONS = 4
_FROM_DATA = frozenset({"from_numpy", "frombuffer", "from_file", "from_dlpack", "as_tensor", "asarray"})


class ProvenanceTracker(Observer):
    """Records in each tensor's `History` what happens to it."""

    def __init__(self) -> None:
        self.moves = 0

    def record_creation(self, operation: str, site: Location | None) -> Creation:
        return Creation(site, operation, current_phase(), self.moves)

    def on_host_result(self, operation: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if not outputs or history_of(outputs[0]).creations or history_of(outputs[0]).sources:
            return  # A download, which `on_transfer` has recorded.
        storages = [
            storage for tensor in inputs[:_MOST_SOURCES] if (storage := storage_of(tensor)) is not None
        ]
        parents = [history_in(storage) for storage in storages]
        if inputs:
            creations = _latest(creation for parent in parents for creation in parent.creations)
            values = _inherited(operation, parents)
        else:
            creations = (self.record_creation(operation, site_of(outputs[0])),)
            values = Values.LOADED if operation in _FROM_DATA else Values.INITIAL
        ancestors = [*storages, *(source for parent in parents for source in parent.live_sources)]
        sources = tuple(map(weakref.ref, {id(storage): storage for storage in ancestors}.values()))
        if len(sources) > _MOST_SOURCES:  # The oldest are the likeliest to be a model's state.
            sources = (*sources[: _MOST_SOURCES // 2], *sources[-_MOST_SOURCES // 2 :])
        blame = parents[0].blame if parents and all(parent.blame for parent in parents) else None
        for output in outputs:
            history = history_of(output)
            history.blame = blame
            history.creations, history.sources, history.values = creations, sources, values
        # In a constructor it is the attribute that stays behind, wherever it was made.
        is_computed = not inputs and creations[0].phase is not Phase.CONSTRUCTING
        if is_computed and (leader := device_given_by(caller_frame())) is not None:
            _follow(history_of(outputs[0]), leader)

    def on_transfer(self, transfer: Transfer) -> None:
        source, result = history_of(transfer.source.tensor), history_of(transfer.result.tensor)
        result.values, result.replacement = source.values, source.replacement
        frame = caller_frame()
        if transfer.result.device.type == "cpu" and (leader := device_given_by(frame)) is not None:
            _follow(result, leader)
        elif transfer.result.device.type == "cpu":
            result.creations = result.creations or (
                self.record_creation("cpu", frame and location_of(frame)),
            )
        else:
            result.creations = result.creations or source.creations
            source.uploaded_at = frame and location_of(frame)
        if frame is not None and (line := _dropping_line(frame)):
            source.dropped_move = line
            match dropped_move_at(line):
                case ast.Call(ast.Attribute(ast.Call())):  # As in `x.float().cuda()`.
                    for original in source.live_sources[:1]:
                        history_in(original).dropped_move = line

    def on_differentiate(self, inputs: Sequence[Tensor]) -> None:
        for tensor in inputs:
            if not isinstance(tensor, nn.Parameter):
                history_of(tensor).is_differentiated = True

    def on_overwrite(self, target: Tensor) -> None:
        history = history_of(target)
        if history.values is not Values.LOADED and not _is_initialising():
            history.values = Values.LOADED


def _follow(history: History, leader: Tensor) -> None:
    """Record that a tensor is on the CPU only because `leader` is, as with `device=x.device`."""
    theirs, storage = history_of(leader), storage_of(leader)
    # A model's weight says where the model was at that time, and it may have moved since.
    if storage is not None and device_of(leader) == CPU and not isinstance(leader, nn.Parameter):
        history.creations, history.blame = theirs.creations, theirs.blame
        history.sources = (weakref.ref(storage), *theirs.sources)[:_MOST_SOURCES]


def _is_initialising() -> bool:
    """Whether `nn.init` is running: `orthogonal_` works its values out aside, and copies them in."""
    return any(frame.f_code.co_filename == nn.init.__file__ for frame in frames())


def _latest(creations: Iterable[Creation]) -> tuple[Creation, ...]:
    return tuple(dict.fromkeys(creations))[-_MOST_CREATIONS:]


def _inherited(operation: str, parents: list[History]) -> Values:
    if not parents or any(parent.values is Values.LOADED for parent in parents):
        return Values.LOADED
    return Values.COPIED if operation == "clone" else parents[0].values


def _dropping_line(frame: FrameType) -> Location | None:
    """The line that throws away the result of the running copy, also if a batch's own `to` returns it."""
    caller = frame
    if frame.f_code.co_name in UPLOADS and frame.f_back and _returns(frame.f_code, frame.f_lineno):
        caller = frame.f_back
    if not _drops(caller.f_code, caller.f_lineno):
        return None
    # `model.to(device)` is such a statement too, and loses nothing.
    inside = itertools.takewhile(lambda inner: inner is not caller, frames())
    is_module = any(
        inner.f_code.co_name == "_apply" or isinstance(receiver_of(inner), nn.Module) for inner in inside
    )
    return None if is_module else location_of(caller)


@functools.lru_cache(maxsize=1024)
def _drops(code: CodeType, line: int) -> bool:
    return dropped_move_at(Location(code.co_filename, line)) is not None


@functools.lru_cache(maxsize=1024)
def _returns(code: CodeType, line: int) -> bool:
    return isinstance(statement_at(Location(code.co_filename, line)), ast.Return)
