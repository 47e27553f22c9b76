"""What a move would leave behind outside the model's own attributes: in its hooks, and with its caller."""

import itertools
from collections.abc import Collection, Iterator
from types import FrameType, FunctionType

from torch import Tensor, nn

from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.source import binding_of
from torchstray.analysis.stack import is_installed, location_of, variables_of
from torchstray.auditing.request import Request
from torchstray.compat.hooks import overrides_move
from torchstray.devices.backend import backend_named
from torchstray.diagnose.findings import as_code, finding_at
from torchstray.report.finding import Finding, Location, Severity
from torchstray.rules import Rule
from torchstray.state.boundaries import contains, is_foreign
from torchstray.state.contents import ATOMS
from torchstray.state.hooks import hook_constants
from torchstray.state.reference import Reference, ReferenceKind
from torchstray.state.tags import device_of
from torchstray.state.walk import Walk

_MOST_REFERENCES = 20_000
"""Of one variable, which may be a whole data set."""


def left_in_hooks(request: Request, index: ModelIndex) -> Iterator[Finding]:
    """Without a call, nothing shows whether a hook moves its tensor itself, unless its code can."""
    if overrides_move(request.model):
        return
    for module in (each for each in index.modules if each.registered):
        for constant in hook_constants(module.value):
            code, device = constant.code, device_of(constant.reference.value)
            may_move = not {"to", "cuda", "type_as"}.isdisjoint(code.co_names)
            if device != request.device and not may_move and not is_installed(code.co_filename):
                yield finding_at(
                    Location(code.co_filename, code.co_firstlineno),
                    rule=Rule.UNREGISTERED_TENSOR,
                    severity=Severity.WARNING,
                    message=f"`{constant.name}`, which the hook `{code.co_name}` on "
                    f"`{module.path or index.name}` holds, would stay on {device}",
                    detail="No move reaches a tensor that only a hook holds.",
                    help=f"{constant.name}.to(x.device)  # in the hook, where x is the tensor that it meets",
                )


def shared_with_caller(
    request: Request, index: ModelIndex, caller: FrameType, written: Collection[str]
) -> Iterator[Finding]:
    """The ties and aliases between the model and its caller's other variables that a move would split.

    Memory that never changes can be split without harm, so only weights and the buffers in `written` count.
    """
    if request.is_placed or is_installed(caller.f_code.co_filename):
        return
    own = {id(each.value) for each in index.modules}
    for name, value in (caller.f_globals | variables_of(caller)).items():
        if id(value) in own or not _may_hold_aliases(value, request.model):
            continue
        walk = Walk(value, lambda each: id(each.value) not in own)
        for other in itertools.islice(walk, _MOST_REFERENCES):
            is_tensor = issubclass(type(other.value), Tensor) and not other.ignored
            ours = index.registered_alias_of(other.value) if is_tensor else None
            if ours is not None and _goes_stale(request, ours, other, written):
                yield _split(request, ours, other, name, location_of(caller))
                break


def _may_hold_aliases(value: object, model: nn.Module) -> bool:
    kind = type(value)
    if kind in ATOMS or kind is FunctionType or is_foreign(kind):
        return False
    if isinstance(value, nn.Module):
        return not contains(value, model) and not (overrides_move(value) and overrides_move(model))
    return not (issubclass(kind, dict) and hasattr(value, "_metadata"))  # A `state_dict()` is a snapshot.


def _goes_stale(request: Request, ours: Reference, other: Reference, written: Collection[str]) -> bool:
    if ours.slot is ReferenceKind.BUFFER:
        return ours.path in written
    if not ours.value.requires_grad:
        return False
    if other.value is ours.value:
        return other.owner is not None and backend_named(request.device.type).replaces_parameters
    # A bare variable is usually what the weight was made from.
    return other.parent is not None


def _split(request: Request, ours: Reference, other: Reference, variable: str, here: Location) -> Finding:
    theirs = as_code(variable, other.path) if other.path else variable
    message = f"`{theirs}` is split from `{ours.path}` by a move to {request.device}"
    is_tie = other.registered and other.owner is not None
    return finding_at(
        binding_of(variable, here) or here,
        rule=Rule.SPLIT_TIE if is_tie else Rule.STALE_ALIAS,
        severity=Severity.WARNING if is_tie else Severity.NOTE,
        message=message,
        path=ours.path,
        detail="They are the same data. A move gives the model a copy, which the other does not follow.",
        help=f"model.to(device)  # first, and only then set {theirs}",
    )
