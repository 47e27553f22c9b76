"""Tells the evaluation of a model that the job trains from the calls of a frozen one, such as a teacher."""

import torch
from torch import Tensor, nn

from torchstray.analysis.stack import frames
from torchstray.compat.modules import CALL_CODE, parameters_below
from torchstray.compat.storage import disable_torch_function
from torchstray.dry_run.journal import Journal, Reached

_Kind = tuple[type, tuple[int, ...]]
"""A class, and the sizes of its weights. An average of a model, or one loaded from its file, has its kind."""


class Evaluations:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._is_reached = False
        self._kinds: dict[int, _Kind] = {}
        self._learners: set[int] = set()
        """The ids of the modules that have been called with gradients for their weights."""
        self._trained: set[_Kind] = set()
        """The kinds of those that were in training mode."""

    def on_call(self, module: nn.Module) -> None:
        if self._is_reached:
            return
        if self._is_evaluated(module):
            self._is_reached = True
            self._journal.add_once(Reached.EVALUATION)
        elif not torch.is_grad_enabled():
            self._journal.add_once(Reached.INFERENCE)
        elif id(module) not in self._learners and _has_trainable_weights(module):
            self._learners.add(id(module))
            if vars(module).get("training"):
                self._trained.add(self._kind_of(module))

    def _is_evaluated(self, module: nn.Module) -> bool:
        """Inside a model's own call, checkpointing turns gradients off, and a norm may be in eval mode."""
        is_training = vars(module).get("training")
        if id(module) in self._learners and not torch.is_grad_enabled():
            return not is_training or _is_outermost()
        return not is_training and self._kind_of(module) in self._trained and _is_outermost()

    def _kind_of(self, module: nn.Module) -> _Kind:
        if (kind := self._kinds.get(id(module))) is None or kind[0] is not type(module):
            with disable_torch_function():
                kind = type(module), tuple(map(Tensor.numel, parameters_below(module)))
            self._kinds[id(module)] = kind
        return kind


def _has_trainable_weights(module: nn.Module) -> bool:
    with disable_torch_function():
        return any(weight.requires_grad for weight in parameters_below(module))


def _is_outermost() -> bool:
    return sum(frame.f_code is CALL_CODE for frame in frames()) == 1
