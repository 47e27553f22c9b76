"""The copies of a model that DataParallel makes for each call, and the attributes of modules."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn

from torchstray.compat.patching import Patch


def replication_patch(notify: Callable[[nn.Module, nn.Module], None]) -> Patch:
    """Call `notify` with each module that is replicated, and its replica."""
    original: Callable[[nn.Module], nn.Module] = nn.Module._replicate_for_data_parallel

    def replicate(module: nn.Module) -> nn.Module:
        replica = original(module)
        notify(module, replica)
        return replica

    return Patch(nn.Module, "_replicate_for_data_parallel", replicate, "torch has no hook for it.")


def attribute_patches(
    on_read: Callable[[nn.Module, str, FrameType], None],
    on_write: Callable[[nn.Module, str, object, FrameType], None],
) -> Iterator[Patch]:
    """Call back before each access to an attribute of any module, with the frame that asks. It is slow."""
    get, put = nn.Module.__getattribute__, nn.Module.__setattr__

    def read(module: nn.Module, name: str) -> Any:
        if not name.startswith("__"):
            on_read(module, name, sys._getframe(1))
        return get(module, name)

    def write(module: nn.Module, name: str, value: Any) -> None:
        on_write(module, name, value, sys._getframe(1))
        put(module, name, value)

    yield Patch(nn.Module, "__getattribute__", read, "torch has no hook for it.")
    yield Patch(nn.Module, "__setattr__", write, "torch's hooks tell only of what is registered.")
