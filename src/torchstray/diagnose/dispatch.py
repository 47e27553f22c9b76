"""Delivers events to watches: those of the device, and those of torch's modules and optimizers.

Watches install no hooks of their own. So this is the one place where their faults have to be contained.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from torchstray.compat.hooks import around, around_moves
from torchstray.compat.patching import Patch, patched
from torchstray.compat.replicas import replication_patch
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.events import Observer
from torchstray.diagnose.containment import contained, record_fault
from torchstray.state.walk import walk


class Watch(Observer):
    """An observer that also hears of every module and optimizer. Override what you need."""

    def on_construct(self, new: nn.Module | Optimizer) -> None:
        """Called before it is initialised or unpickled."""

    def on_parameter(self, module: nn.Module, name: str, new: nn.Parameter) -> None:
        """Called before a parameter is registered."""

    def on_child(self, module: nn.Module, name: str, new: nn.Module | None) -> None:
        """Called before a child is registered."""

    def before_move(self, model: nn.Module) -> None:
        """Called before `to`, `cuda`, `half` and the like. Not called again for the model's children."""

    def after_move(self, model: nn.Module, error: Exception | None) -> None:
        """Called after that move. `error` is what it raised."""

    def after_to_empty(self, model: nn.Module, recurse: bool) -> None:
        """Called after `to_empty`, which is a move too."""

    def on_replicate(self, module: nn.Module, replica: nn.Module) -> None:
        """Called when DataParallel has copied one module for a GPU, and has yet to give it weights."""

    def on_optimizer_error(self, error: ValueError, group: object) -> None:
        """Called when an optimizer refuses a `group` of parameters, or its own arguments if that is None."""

    def before_step(self, optimizer: Optimizer) -> None:
        """Called before an optimizer's `step`."""

    def after_step(self, optimizer: Optimizer) -> None:
        """Called after an optimizer's `step`."""

    def close(self) -> None:
        """Called when the watching ends."""


_EVENTS = [name for name in dir(Watch) if not name.startswith("_")]


class Dispatcher(Watch):
    """Passes each event on to its watches, in order, with the simulation's function mode off.

    Give it to a simulation as an observer for the device's events, and install it for torch's.
    """

    def __init__(self, *watches: Observer) -> None:
        self._handlers: dict[str, list[Callable[..., None]]] = {event: [] for event in _EVENTS}
        self._thread = threading.local()
        vars(self).update({event: partial(_send, handlers) for event, handlers in self._handlers.items()})
        self.add(*watches)

    def add(self, *watches: Observer) -> None:
        """Call it before `installed`."""
        for watch in watches:
            for event, handlers in self._handlers.items():
                if getattr(type(watch), event, None) not in (None, getattr(Watch, event)):
                    handlers.append(getattr(watch, event))

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Hook into torch, for the events that some watch wants."""
        with ExitStack() as stack:
            stack.callback(self.close)
            stack.enter_context(patched(self._patches()))
            if self._handlers["on_parameter"] or self._handlers["on_child"]:
                stack.enter_context(hooks.register_module_parameter_registration_hook(self.on_parameter))
                stack.enter_context(hooks.register_module_module_registration_hook(self.on_child))
            if self._handlers["before_step"] or self._handlers["after_step"]:
                stack.enter_context(register_optimizer_step_pre_hook(lambda o, *_: self.before_step(o)))
                stack.enter_context(register_optimizer_step_post_hook(lambda o, *_: self.after_step(o)))
            yield

    def _patches(self) -> Iterator[Patch]:
        reason = "torch has no hook for it."
        for kind in (nn.Module, Optimizer):
            yield around(kind, "__init__", self._constructing, reason)
            yield around(kind, "__setstate__", self._constructing, reason)
        yield around_moves(self._moving)
        if self._handlers["after_to_empty"]:
            yield around(nn.Module, "to_empty", self._emptying, reason)
        if self._handlers["on_replicate"]:
            yield replication_patch(self.on_replicate)
        if self._handlers["on_optimizer_error"]:
            yield around(Optimizer, "add_param_group", self._adding_group, reason)

    @contextmanager
    def _constructing(self, new: Any, /, *_args: object, **_kwargs: object) -> Iterator[None]:
        self.on_construct(new)
        try:
            yield
        except ValueError as error:
            if isinstance(new, Optimizer):
                self.on_optimizer_error(error, None)
            raise

    @contextmanager
    def _adding_group(self, _optimizer: Optimizer, param_group: object) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.on_optimizer_error(error, param_group)
            raise

    @contextmanager
    def _moving(self, model: nn.Module, /, *_args: object, **_kwargs: object) -> Iterator[None]:
        if getattr(self._thread, "is_moving", False):
            yield
            return
        self.before_move(model)
        self._thread.is_moving = True
        try:
            yield
        except Exception as error:
            self.after_move(model, error)
            raise
        finally:
            self._thread.is_moving = False
        self.after_move(model, None)

    @contextmanager
    def _emptying(
        self, model: nn.Module, /, *_: object, recurse: bool = True, **__: object
    ) -> Iterator[None]:
        yield
        self.after_to_empty(model, recurse)


def _send(handlers: list[Callable[..., None]], *arguments: object) -> None:
    with disable_torch_function():
        for handler in handlers:
            try:
                handler(*arguments)
            except Exception as error:
                # A watch may raise the error that its event carries, to hand it to the program.
                if any(error is getattr(event, "error", None) for event in arguments if is_dataclass(event)):
                    raise
                record_fault(f"running {handler.__qualname__}", error)


class FirstCall:
    """Calls `look` once when an expected model is next called, which is when its set-up is over.

    A hook on the model itself would be copied and pickled with it, so this uses a global one. That slows
    every call, so it is in place only while a model is expected.
    """

    def __init__(self, look: Callable[[nn.Module], None], *, on_return: bool = False) -> None:
        self._on_return = on_return
        self._look = look
        self._awaited: dict[int, tuple[weakref.ref[nn.Module], set[int]]] = {}
        self._hook: RemovableHandle | None = None

    def expect(self, model: nn.Module) -> None:
        """Unless a return is awaited, a call of any part counts: `generate` never calls the model itself."""
        key, awaited = id(model), self._awaited
        parts = (
            {key} if self._on_return else {id(r.value) for r in walk(model) if isinstance(r.value, nn.Module)}
        )
        awaited[key] = weakref.ref(model, lambda _: awaited.pop(key, None)), parts
        register = (
            hooks.register_module_forward_hook if self._on_return else hooks.register_module_forward_pre_hook
        )
        self._hook = self._hook or register(self._on_call)

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _on_call(self, module: nn.Module, *_args: object) -> None:
        for key, (reference, parts) in self._awaited.copy().items():
            if id(module) in parts and (model := reference()) is not None:
                self._awaited.pop(key, None)
                with contained("looking at a model as it is called"):
                    self._look(model)
        if not self._awaited:
            self.close()
