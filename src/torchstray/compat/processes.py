"""The private parts of `multiprocessing` and of Lightning's launcher through which children are followed."""

import importlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import spawn, util
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, TypeVar

from torchstray.compat.frames import hide_our_frames
from torchstray.compat.late_patching import patched_on_import
from torchstray.compat.patching import Patch, patched

T = TypeVar("T")

_AFTER_QUEUES = -100
_TIME_TO_REPORT = 20.0
_CHILD_COMMAND = re.compile(r"(import sys; )?from multiprocessing\.")
LIGHTNING_LAUNCHERS = tuple(
    f"{package}.strategies.launchers.subprocess_script"
    for package in ("lightning.fabric", "lightning_fabric", "lightning.pytorch", "pytorch_lightning")
)
STARTS_OTHER_RANKS = ("_SubprocessScriptLauncher", "_call_children_scripts")
"""A class in each of `LIGHTNING_LAUNCHERS`, and its method."""


def at_process_end(callback: Callable[[], object]) -> None:
    """Like `atexit.register`, which a forked child of `multiprocessing` skips. Queues are flushed by then."""
    util.Finalize(None, callback, exitpriority=_AFTER_QUEUES)


def in_forked_children(owner: T, callback: Callable[[T], object]) -> None:
    """While `owner` lives, call back in each child that `multiprocessing` forks, before its target."""
    util.register_after_fork(owner, callback)


@contextmanager
def on_death_of_child(callback: Callable[[BaseException], object]) -> Iterator[None]:
    """Call back in each child of `multiprocessing` whose work raises, with the error."""
    original = BaseProcess._bootstrap  # type: ignore[attr-defined]

    def bootstrap(process: Any, /, *args: Any, **kwargs: Any) -> Any:
        process.run = partial(watch, process.run)
        return original(process, *args, **kwargs)

    def watch(run: Callable[[], object]) -> None:
        try:
            run()
        except BaseException as error:
            callback(error)
            hide_our_frames(error)
            raise

    reason = "Newer Pythons have forgotten the error by the time that `at_process_end` calls back."
    with patched([Patch(BaseProcess, "_bootstrap", bootstrap, reason)]):
        yield


def is_multiprocessing_child() -> bool:
    """Unlike `parent_process`, this knows while the child is still importing the program."""
    return any(_CHILD_COMMAND.match(argument) for argument in sys.orig_argv)


def work_of(process: BaseProcess) -> Callable[..., object]:
    """What a process that has yet to be started will run."""
    return getattr(process, "_target", None) or process.run


@contextmanager
def own_fork_server() -> Iterator[None]:
    """A fork server keeps the environment of its start, so the block must not share one with other code."""
    servers: list[Any] = []

    def patches(module: ModuleType) -> Iterator[Patch]:
        servers.append(server := module.ForkServer())

        def connect(descriptors: list[int]) -> Any:
            # Newer Pythons would load `__main__` in the server, before torch and so before it has joined us.
            others = [name for name in module._forkserver._preload_modules if name != "__main__"]
            server.set_forkserver_preload(["torch", *others])
            return server.connect_to_new_process(descriptors)

        yield Patch(module, "connect_to_new_process", connect, "Children must start from this environment.")

    try:
        with patched_on_import({"multiprocessing.forkserver": patches}):
            yield
    finally:
        for server in servers:
            if server._forkserver_alive_fd is not None:
                os.close(server._forkserver_alive_fd)  # It ends when its children have too.


class _ImportsTorch:
    def __reduce__(self) -> tuple[Any, ...]:
        # A function is pickled by its name, and `import_module` may be patched.
        return importlib.__import__, ("torch",)


@contextmanager
def torch_first_in_spawned_children() -> Iterator[None]:
    """Have a child that `multiprocessing` spawns import torch, and so join the run, before the program."""
    original = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        return original(name) | {"torchstray": _ImportsTorch()}

    reason = "The child unpickles this before it imports the program, and ignores other keys."
    with patched([Patch(spawn, "get_preparation_data", get_preparation_data, reason)]):
        yield


@contextmanager
def patient_launchers() -> Iterator[None]:
    """When a rank fails, Lightning kills the first one outright, and that one has the report to write."""
    with patched_on_import(dict.fromkeys(LIGHTNING_LAUNCHERS, _delay_killing)):
        yield


def _delay_killing(module: ModuleType) -> Iterator[Patch]:
    observer = getattr(module, "_ChildProcessObserver", None)
    if observer is None:
        return

    def kill_later(thread: object) -> None:
        time.sleep(_TIME_TO_REPORT)
        observer._terminate_all(thread)

    def start(thread: Any) -> None:
        # On the instance, since the thread outlives this patch.
        thread._terminate_all = partial(kill_later, thread)
        super(observer, thread).start()

    yield Patch(observer, "start", start, "It sends SIGKILL to its own process.")
