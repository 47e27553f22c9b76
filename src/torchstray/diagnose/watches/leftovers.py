"""Finds what a model keeps from earlier, although its device, weights or mode have changed."""

from collections.abc import Iterator

from torch import Tensor

from torchstray.analysis.graph import Graph
from torchstray.analysis.history import history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.strays import Stray, classify, find_strays, unregistered_dropout
from torchstray.compat.storage import version_of
from torchstray.diagnose.findings import NOT_SAVED, NOT_SWITCHED, finding_for
from torchstray.report.finding import Finding, Severity
from torchstray.state.reference import REGISTERED_SLOTS
from torchstray.state.tags import device_of

_FIRST_VERSION = "torchstray_version"


def outlived_source(model: ModelIndex, stray: Stray, graph: Graph) -> str | None:
    """The path of a parameter that was updated since a backward pass went through this very stray."""
    used = [tensor for tensor in stray.tensors if not tensor.is_leaf and graph.reaches(tensor)]
    if stray.aliased_path is not None or not used:
        return None
    leaves = set(map(id, Graph.behind(used[:1]).leaves))
    source = next((reference for reference in model.registered if id(reference.value) in leaves), None)
    return source.path if source and _changed_since_first_use(used[0], source.value) else None


def outlived_originals(graph: Graph) -> Iterator[Tensor]:
    """The leaves that were updated since an earlier backward pass went through this very copy of them."""
    for node in graph.nodes:
        if node.name().startswith("ToCopy"):
            original = getattr(node.next_functions[0][0], "variable", None)
            if original is not None and history_of(original).uploaded_at:
                version = version_of(original)
                if node.metadata.setdefault(_FIRST_VERSION, version) != version:
                    yield original


def left_training(model: ModelIndex) -> Iterator[Finding]:
    """Hidden layers such as dropout that are still random, although their model is in `eval()` mode."""
    for reference in unregistered_dropout(model):
        if reference.value.training and reference.owner is not None and not reference.owner.training:
            stray = classify(model, reference, [])
            if reference.slot not in REGISTERED_SLOTS and not stray.origin.in_library:
                yield finding_for(stray, Severity.WARNING, NOT_SWITCHED)


def _changed_since_first_use(result: Tensor, source: Tensor) -> bool:
    history = history_of(result)
    if history.source_version is None:
        history.source_version = version_of(source)
    return history.source_version != version_of(source)


def harmless_strays(model: ModelIndex) -> Iterator[Finding]:
    """Notes, since another branch of the program may use them. A harmful one has a graver finding already."""
    devices = {device_of(reference.value) for reference in model.registered}
    if len(devices) != 1 or (device := devices.pop()).type in ("cpu", "meta"):
        return
    for stray in find_strays(model):
        if stray.origin.in_library or stray.origin.is_cache:
            continue
        if elsewhere := next((other for other in map(device_of, stray.tensors) if other != device), None):
            message_tail = (
                f"is on {elsewhere} while {model.name} is on {device}, which did no harm in this run"
            )
            yield finding_for(stray, Severity.NOTE, message_tail)
        elif stray.trainable:
            yield finding_for(stray, Severity.NOTE, NOT_SAVED)
