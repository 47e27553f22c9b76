"""Naming the constant that is uploaded again and again, and saying what to do about it."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from types import ModuleType

from torch import Tensor, UntypedStorage, nn

from torchstray.analysis.history import history_in
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.source import names_read_at
from torchstray.analysis.stack import frames, is_installed, location_of, user_location, variables_of
from torchstray.analysis.strays import stray_around
from torchstray.diagnose.findings import as_code, cause_of, finding_at
from torchstray.diagnose.remedies import remedy_for
from torchstray.diagnose.watches.live_objects import LiveObjects
from torchstray.profiling.totals import Totals
from torchstray.report.finding import Finding, Location, Severity
from torchstray.report.quantities import size
from torchstray.rules import Rule
from torchstray.state.reference import Reference
from torchstray.state.tags import site_of

_NEGLIGIBLE_BYTES = 4096
_DETAIL = (
    "The results are right, but each copy takes time, and an ordinary copy also makes Python wait until the "
    "device has finished its queued work."
)


@dataclass(frozen=True, kw_only=True)
class Constant:
    path: str | None
    made_at: Location | None
    uploaded_at: Location | None
    help: str
    is_held: bool = False
    """Whether a model holds it."""
    is_rebuilt: bool = False
    """It is made anew, with the same values, for each upload."""

    @property
    def cause(self) -> Hashable:
        return cause_of(self.finding(Totals(to_device=1)))

    def finding(self, uploads: Totals) -> Finding:
        subject = f"`{self.path}`" if self.path else "the same data"
        verb = "is made on the CPU and copied" if self.is_rebuilt and not self.is_held else "is copied"
        is_negligible = not self.is_held and uploads.bytes / uploads.to_device < _NEGLIGIBLE_BYTES
        return finding_at(
            self.made_at or self.uploaded_at,
            rule=Rule.REPEATED_TRANSFER,
            severity=Severity.NOTE if is_negligible else Severity.WARNING,
            message=f"{subject} {verb} to the device {uploads.to_device:,} times, unchanged "
            f"({size(uploads.bytes)} in all)",
            path=self.path,
            used_at=self.uploaded_at,
            detail=_DETAIL,
            help=self.help,
        )


def held_by_model(live_objects: LiveObjects, storage: UntypedStorage) -> Constant | None:
    return _held_in(live_objects.models(), [storage])


def identify(
    live_objects: LiveObjects, source: Tensor, storage: UntypedStorage, *, is_rebuilt: bool
) -> Constant | None:
    """None if the user has said to ignore it, if a library makes it, or if it is a data loader's batch."""
    here, history = user_location(), history_in(storage)
    is_made_here = site_of(source) == here or any(
        creation.phase.is_computing for creation in history.creations
    )
    if is_rebuilt and not is_made_here:
        return None
    models = live_objects.models()
    storages = [storage, *history.live_sources]
    if any(model.ignores(each) for model in models for each in storages):
        return None
    if constant := _held_in(models, storages):
        return replace(constant, is_rebuilt=is_rebuilt)
    if is_rebuilt and (site := site_of(source)) and is_installed(site.file):
        return None
    name = _variable_for(here, storage)
    if is_rebuilt or name is None:
        remedy = "# Put it on the device once: before the loop, or as a buffer in __init__."
    else:
        remedy = f"{name} = {name}.to(device)  # once, before the loop"
    return Constant(path=name, made_at=site_of(source), uploaded_at=here, help=remedy, is_rebuilt=is_rebuilt)


def _held_in(models: list[ModelIndex], storages: list[UntypedStorage]) -> Constant | None:
    for storage in storages:
        for model in models:
            for reference in model.references_to(storage)[:1]:
                return _of_model(model, reference)
    return None


def _of_model(model: ModelIndex, reference: Reference) -> Constant:
    if reference.registered:
        subject, remedy = reference, "model.to(device)  # the module that owns it is still on the CPU"
        made_at = model.origins.of(reference, reference.value).location
    else:
        stray = stray_around(model, reference)
        subject, remedy, made_at = stray.subject, remedy_for(stray), stray.origin.location
    return Constant(
        path=subject.path, made_at=made_at, uploaded_at=user_location(), help=remedy, is_held=True
    )


def _variable_for(line: Location | None, storage: UntypedStorage) -> str | None:
    """The code by which the uploading line refers to the storage, such as `tables[0]`."""
    frame = next((frame for frame in frames() if location_of(frame) == line), None)
    if frame is None or line is None:
        return None
    variables = variables_of(frame)
    for name in names_read_at(line):
        value = variables.get(name, frame.f_globals.get(name))
        if not issubclass(type(value), nn.Module | ModuleType | type):
            for reference in ModelIndex(value).references_to(storage)[:1]:
                return as_code(name, reference.path)
    return None
