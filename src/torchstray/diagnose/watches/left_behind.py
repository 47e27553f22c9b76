"""What shares memory with a model from outside it, and keeps the old memory when the model moves.

That is an alias in a variable, or a weight of a second model that is moved by itself.
"""

import ast
import threading
import weakref
from dataclasses import dataclass

from torch import Tensor, nn

from torchstray.analysis.history import Departure, history_in, history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.sharing import overlap
from torchstray.analysis.source import assignments_to, calls_in, statement_at
from torchstray.analysis.stack import is_installed, location_of, user_location
from torchstray.compat.frames import caller_frame
from torchstray.compat.storage import storage_of
from torchstray.devices.events import Transfer
from torchstray.diagnose.dispatch import FirstCall, Watch
from torchstray.diagnose.findings import as_code, describe_change, finding_at
from torchstray.report.finding import Finding, Location, Severity
from torchstray.rules import Rule, remedies
from torchstray.state.reference import Reference, ReferenceKind
from torchstray.state.tags import device_of


@dataclass(frozen=True)
class _Tie:
    """A weight of one model that shared its memory with one of another, which moved first."""

    model: weakref.ref[nn.Module]
    path: str
    other: Departure
    tied_at: Location | None


class LeftBehindWatch(Watch):
    """Marks the old memory that outlives a move. That costs nothing where nothing keeps it."""

    def __init__(self) -> None:
        self._thread = threading.local()
        self._ties: dict[_Tie, Finding | None] = {}
        self._writes: dict[Location, Finding] = {}
        self._first_call = FirstCall(lambda _: self.review())

    def close(self) -> None:
        self._first_call.close()

    def findings(self) -> list[Finding]:
        return [*filter(None, self._ties.values()), *self._writes.values()]

    def before_move(self, model: nn.Module) -> None:
        site, owner, index = user_location(), weakref.ref(model), ModelIndex(model)
        self._thread.before = before = []
        for reference in index.registered:
            tensor = reference.value
            if (storage := storage_of(tensor)) is None or tensor.is_nested:
                continue
            departure = Departure(owner, reference.path, site, _geometry(tensor), id(tensor))
            before.append((weakref.ref(storage), departure))
            earlier = history_in(storage).departure
            if earlier and (tie := _tie(index, reference, earlier, departure)):
                self._ties.setdefault(tie, None)
                self._first_call.expect(model)

    def after_move(self, model: nn.Module, error: Exception | None) -> None:
        before = vars(self._thread).pop("before", [])
        alive = [
            (storage, departure) for reference, departure in before if (storage := reference()) is not None
        ]
        kept = {id(storage_of(each.value)) for each in ModelIndex(model).registered} if alive else ()
        for storage, departure in alive:
            if id(storage) not in kept:
                history_in(storage).departure = departure

    def review(self) -> None:
        """Judge each tie again while its models live, since the program may tie them anew."""
        for tie in list(self._ties):
            first, second = _tensor(tie.other.model, tie.other.path), _tensor(tie.model, tie.path)
            if first is not None and second is not None:
                is_split = device_of(first) == device_of(second) and not overlap(first, second)
                self._ties[tie] = _split(tie) if is_split else None

    def on_transfer(self, transfer: Transfer) -> None:
        # Old memory that is filled from the device is a copy that the program keeps on purpose.
        history_of(transfer.result.tensor).departure = None

    def on_overwrite(self, target: Tensor) -> None:
        departure, frame = history_of(target).departure, caller_frame()
        if departure is None or departure.model() is None or frame is None:
            return
        here = location_of(frame)
        is_written_here = any(remedies.called_name(call) == "copy_" for call in calls_in(statement_at(here)))
        if is_written_here and not is_installed(here.file) and here not in self._writes:
            self._writes[here] = finding_at(
                here,
                rule=Rule.STALE_ALIAS,
                severity=Severity.WARNING,
                message=f"this writes to what was `{departure.path}` until "
                f"{describe_change('move', departure.site)}, so the model does not change",
                help=remedies.take_after_move(as_code("model", departure.path)),
            )


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    return tensor.storage_offset(), tensor.numel()


def _tie(index: ModelIndex, reference: Reference, earlier: Departure, now: Departure) -> _Tie | None:
    """The tie, if the program wrote one. Models also share memory by accident, as after `assign=True`."""
    if reference.slot is not ReferenceKind.PARAMETER or earlier.geometry != now.geometry:
        return None
    if earlier.model() in (None, index.root) or now.site is None:
        return None
    names = {".".join(path.split(".")[-2:]) for path in (now.path, earlier.path)}
    lines = [
        line
        for name in names
        for line in assignments_to(name, now.site.file)
        if _reads_weight(line, earlier, now)
    ]
    if not lines and earlier.identity != now.identity:
        return None
    return _Tie(now.model, now.path, earlier, lines[0] if lines else now.site)


def _reads_weight(line: Location, *ends: Departure) -> bool:
    value = getattr(statement_at(line), "value", None)
    return value is not None and any(
        f".{end.path.rpartition('.')[2]}" in remedies.quoted(value) for end in ends
    )


def _tensor(model: weakref.ref[nn.Module], path: str) -> Tensor | None:
    reference = None if (module := model()) is None else ModelIndex(module).by_path.get(path)
    return reference.value if reference else None


def _split(tie: _Tie) -> Finding:
    first, second = (type(model()).__name__ for model in (tie.other.model, tie.model))
    match statement_at(tie.tied_at):
        case ast.Assign([target], value):
            remedy = remedies.tie_again(ast.unparse(target), ast.unparse(value))
        case _:
            remedy = remedies.tie_again(f"second.{tie.path}", f"first.{tie.other.path}")
    return finding_at(
        tie.tied_at,
        rule=Rule.SPLIT_TIE,
        severity=Severity.ERROR,
        message=f"`{tie.path}` of {second} is split from `{tie.other.path}` of {first} by "
        f"{describe_change('move', tie.other.site)}",
        path=tie.path,
        help=remedy,
    )
