"""What a run left behind without harm."""

from collections.abc import Iterator

from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.strays import find_strays
from torchstray.diagnose.findings import NOT_SAVED, finding_for
from torchstray.report.finding import Finding, Severity
from torchstray.state.tags import device_of


def left_behind(model: ModelIndex) -> Iterator[Finding]:
    """Notes, since another branch of the program may use them. A harmful one has a graver finding already."""
    devices = {device_of(holding.value) for holding in model.registered}
    if len(devices) != 1 or (device := devices.pop()).type in ("cpu", "meta"):
        return
    for stray in find_strays(model):
        if stray.origin.in_library or stray.origin.is_cache:
            continue
        if elsewhere := next((other for other in map(device_of, stray.tensors) if other != device), None):
            fate = f"is on {elsewhere} while {model.name} is on {device}, which did no harm in this run"
            yield finding_for(stray, Severity.NOTE, fate)
        elif stray.trainable:
            yield finding_for(stray, Severity.NOTE, NOT_SAVED)
