"""accelerate counts the batches whose gradients it accumulates. A late iteration is one that applies them."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torchstray.compat.hooks import around
from torchstray.compat.patching import Patch
from torchstray.dry_run.loops.short_loop import Context


def patches(context: Context, module: ModuleType) -> Iterator[Patch]:
    @contextmanager
    def deciding(accelerator: Any, *_args: object, **_kwargs: object) -> Iterator[None]:
        loops = context.activity.thread.loops
        if loops and loops[-1].is_late:
            accelerator.step = accelerator.gradient_accumulation_steps - 1
        yield

    if hasattr(module.Accelerator, "_do_sync"):
        yield around(module.Accelerator, "_do_sync", deciding, "Its count misses the skipped batches.")
