"""`torchstray run --repair`: each model of a program is repaired just before it first matters."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.stack import frames, receivers
from torchstray.analysis.strays import Stray, find_strays
from torchstray.compat.hooks import around
from torchstray.compat.patching import Patch, patched
from torchstray.compat.registration import is_replica
from torchstray.compat.storage import disable_torch_function
from torchstray.diagnose.findings import cause_of, finding_for
from torchstray.mend.module_tree import ModuleTree
from torchstray.mend.policy import is_module
from torchstray.mend.record import is_repaired, record_of
from torchstray.mend.repairing import leave_evident_host_tensors, repair_structure
from torchstray.report.finding import Finding, Severity
from torchstray.rules import Rule
from torchstray.rules.names import MODULE_CONVERSIONS, MOVES

# A move repairs its model anew, since the program may have added to it. The others run at every step.
_READS = ("named_parameters", "state_dict", "load_state_dict", "train")

_TRAINED = "was repaired, and now moves, trains and is saved with its model"
_OUTCOMES = {
    Rule.UNREGISTERED_MODULE: _TRAINED,
    Rule.UNREGISTERED_PARAMETER: _TRAINED,
    Rule.DEMOTED_PARAMETER: _TRAINED,
    Rule.STALE_ALIAS: "was repaired, and now stays the same data as `{alias}` in a move",
}
_CARRIED = "was repaired, and now moves with its model"


@contextmanager
def repairing() -> Iterator[list[Finding]]:
    """Gives a list that fills with one note for each cause that was repaired."""
    with ExitStack() as patches:
        repairer = _Repairer(patches)
        repairer.watch(nn.Module, (*MODULE_CONVERSIONS, *_READS))

        @contextmanager
        def then_watch(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[None]:
            yield
            repairer.watch_overrides(type(module))

        reason = "A class's own `to` may never reach that of nn.Module."
        patches.enter_context(patched([around(nn.Module, "__init__", then_watch, reason)]))
        yield repairer.notes


class _Repairer:
    def __init__(self, patches: ExitStack) -> None:
        self.notes: list[Finding] = []
        self._patches = patches
        self._watched: set[type] = {nn.Module}
        self._finished = WeakIdKeyDictionary()
        self._thread = threading.local()

    def watch_overrides(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self._watched and issubclass(base, nn.Module):
                self._watched.add(base)
                self.watch(base, tuple(name for name in MOVES if callable(vars(base).get(name))))

    def watch(self, kind: type, names: tuple[str, ...]) -> None:
        reason = "The model must be repaired before it is moved, or its parameters are listed."
        patches = [Patch(kind, name, self._repairing_first(name, vars(kind)[name]), reason) for name in names]
        self._patches.enter_context(patched(patches))

    def _repairing_first(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def repair_first(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "is_busy", False) or (
                name not in MODULE_CONVERSIONS and module in self._finished
            ):
                return method(module, *args, **kwargs)
            had_override = name in vars(module)
            with self._busy():
                self._repair(module)
                # The repair may have just overridden this very method, too late for the caller to find it.
                if not had_override and name in vars(module) and getattr(type(module), name) is repair_first:
                    return vars(module)[name](*args, **kwargs)
                return method(module, *args, **kwargs)

        return repair_first

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._thread.is_busy = True
        try:
            yield
        finally:
            self._thread.is_busy = False

    def _repair(self, model: nn.Module) -> None:
        if is_replica(model):
            return
        with disable_torch_function():
            strays = find_strays(ModelIndex(model))
            notes = [(stray, _note_for(stray)) for stray in strays if _can_be_mended(stray)]
        with ExitStack() as undo:
            repair_structure(model, (), undo)
            leave_evident_host_tensors(model)
            undo.pop_all()
        known = set(map(cause_of, self.notes))
        for stray, note in notes:
            if cause_of(note) not in known and not _was_left(stray):
                known.add(cause_of(note))
                self.notes.append(note)
        constructors = [frame for frame in frames() if frame.f_code.co_name == "__init__"]
        unfinished = set(map(id, receivers(constructors, nn.Module)))
        for module in ModuleTree(model).modules:
            if id(module) not in unfinished:
                self._finished[module] = None


def _can_be_mended(stray: Stray) -> bool:
    return stray.derived_from is None or stray.aliased_path is not None


def _was_left(stray: Stray) -> bool:
    holder = stray.subject.attribute.parent
    if holder is None or not is_module(holder.value) or not is_repaired(holder.value):
        return True
    return stray.subject.path_from(holder) in record_of(holder.value).left


def _note_for(stray: Stray) -> Finding:
    finding = finding_for(
        stray, Severity.NOTE, _OUTCOMES.get(stray.rule, _CARRIED).format(alias=stray.aliased_path)
    )
    return replace(finding, detail="The repair lasts for this run only. The source is unchanged.")
