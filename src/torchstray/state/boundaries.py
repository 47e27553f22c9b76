"""Where a model's state ends: what a model may refer to without owning it."""

import io
import logging
import threading
import types
from typing import Any

from torch import Tensor, nn, optim
from torch.utils import data

from torchstray.compat.modules import own_children


class Bookkeeping:
    """The base of what torchstray itself keeps in a model."""

    __slots__ = ()


_DRIVERS = (optim.Optimizer, data.DataLoader)
_FOREIGN = (
    *_DRIVERS,
    Bookkeeping,
    optim.lr_scheduler.LRScheduler,
    data.Dataset,
    data.Sampler,
    type,
    types.ModuleType,
    io.IOBase,
    logging.Logger,
    threading.Thread,
    BaseException,
)
# Frameworks share no base class for these roles, and none of them may be imported to ask.
_FOREIGN_SUFFIXES = (
    "Accelerator",
    "DataLoader",
    "DataLoaderIter",
    "DataModule",
    "Dataset",
    "Fabric",
    "Logger",
    "Optimizer",
    "ReplayBuffer",
    "SummaryWriter",
    "Trainer",
)


def is_foreign(kind: type) -> bool:
    """Whether objects of this type are datasets, loaders, optimizers, trainers, imports or the like."""
    if issubclass(kind, nn.Module):
        return False
    if str(kind.__module__).startswith("torch.distributed.") and not issubclass(kind, Tensor):
        return True  # Such as FSDP's records, which hold every weight a second time.
    return any(base in _FOREIGN or base.__name__.endswith(_FOREIGN_SUFFIXES) for base in kind.__mro__)


def drives_training(attributes: dict[str, Any]) -> bool:
    """Whether a plain object with these attributes is a trainer, whatever it is called."""
    return any(issubclass(type(value), _DRIVERS) for value in attributes.values())


def contains(module: nn.Module, descendant: object) -> bool:
    """Whether `module` is a registered ancestor of `descendant`."""
    seen, pending = {id(module)}, [module]
    while pending:
        for child in own_children(pending.pop()).values():
            if child is descendant:
                return True
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
    return False
