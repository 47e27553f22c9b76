"""Checking the example inputs and the optimizers that `audit` and `repair` are given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor
from torch.optim import Optimizer


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def checked(cls, args: object, kwargs: object) -> Self | None:
        if args is None and kwargs is None:
            return None
        if isinstance(args, Tensor):
            args = (args,)
        if not isinstance(args, tuple | list | None):
            raise TypeError(
                f"args must be a tuple of the model's arguments, not {type(args).__name__}: "
                "write args=(value,) for one argument, or kwargs=... for named ones"
            )
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs must be a mapping, not {type(kwargs).__name__}")
        return cls(tuple(args or ()), dict(kwargs or {}))


def checked_optimizers(optimizer: object) -> tuple[Optimizer, ...]:
    listed = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    given: Sequence[Any] = [] if optimizer is None else listed
    for each in given:
        if not isinstance(each, Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {describe_type(each)}")
    return tuple(given)


def describe_type(value: object) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
