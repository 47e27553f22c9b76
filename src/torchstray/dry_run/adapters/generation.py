"""Ends a long `generate` of transformers early, as if every sequence had reached its last token."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from torchstray.compat.hooks import around
from torchstray.compat.patching import Patch
from torchstray.dry_run.loops.iterations import Iterations, site_of_call
from torchstray.dry_run.loops.short_loop import Context

_REASON = "Its loop has as many iterations as there are tokens."


class _Generation(threading.local):
    tokens: Iterations | None = None
    is_running = False


def patches(context: Context, module: ModuleType) -> Iterator[Patch]:
    state, ask = _Generation(), module.StoppingCriteriaList.__call__

    @contextmanager
    def generating(*_args: object, **_kwargs: object) -> Iterator[None]:
        outer = state.tokens, state.is_running
        state.tokens, state.is_running = None, True
        try:
            yield
        finally:
            state.tokens, state.is_running = outer

    def is_done(criteria: Any, sequences: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        answer = ask(criteria, sequences, *args, **kwargs)
        if not (state.is_running and criteria.max_length and isinstance(answer, torch.Tensor)):
            return answer
        if state.tokens is None:
            left = range(criteria.max_length - sequences.shape[-1])
            state.tokens = Iterations(context, site_of_call(context, "the tokens of `generate`"), left)
        is_over = next(state.tokens, None) is None and state.tokens.loop.is_late
        return torch.ones_like(answer) if is_over else answer

    yield around(module.GenerationMixin, "generate", generating, _REASON)
    yield Patch(module.StoppingCriteriaList, "__call__", is_done, _REASON)
