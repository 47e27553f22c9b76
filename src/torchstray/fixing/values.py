"""The values of a run, in brief, to show that an edit has kept them."""

import itertools
import math
import random
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchstray.compat.patching import Patch, patched
from torchstray.compat.storage import disable_torch_function
from torchstray.state.walk import tensors_among

Summary = tuple[float, ...]
"""Of one tensor."""

_ALWAYS_RECORDED = 2000
"""Calls and steps. After that many, only every `_STRIDE`th is."""
_STRIDE = 37
_SAMPLES = 4
_TOLERANCE = 1e-4
"""Making a tensor contiguous can change the order of a sum."""

_NUMBER = re.compile(r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?|\bnan\b|\binf\b")
_NO_VALUE = re.compile(r"\b(?:cuda|xla|mps):\d+|grad_fn=<\w+>|0x[0-9a-f]+|\bline \d+")
_ABOUT_THE_MACHINE = re.compile(
    r"\d:\d\d|\d\s*(?:[mµn]?s|sec\w*|min\w*|[KMG]i?B)\b|/s\b|\b(?:time|took|elapsed|eta|mem\w*|speed)\b", re.I
)


@dataclass(frozen=True)
class RunValues:
    tensors: dict[str, list[Summary]]
    """For each process, the outputs of its layers and its weights after each step, in order."""
    printed: str

    @property
    def is_empty(self) -> bool:
        return not any(self.tensors.values()) and not _printed_numbers(self.printed)

    def are_repeated_in(self, other: "RunValues") -> bool:
        """Whether another run of the same program computed the same tensors."""
        return _same_tensors(self, other, ended_early=False)

    def are_kept_in(self, edited: "RunValues", unsteady: frozenset[int], ended_early: bool) -> bool:
        """`unsteady` lines of output are not compared. A run that `ended_early` may now go further."""
        old, new = _printed_numbers(self.printed), _printed_numbers(edited.printed)
        if len(new) < len(old) or (len(new) > len(old) and not ended_early):
            return False
        pairs = (pair for index, pair in enumerate(zip(old, new, strict=False)) if index not in unsteady)
        return all(itertools.starmap(_are_close, pairs)) and _same_tensors(self, edited, ended_early)

    def unsteady_lines(self, other: "RunValues") -> frozenset[int]:
        """Those that differ between two runs of the same program, such as a name with the time in it."""
        pairs = zip(_printed_numbers(self.printed), _printed_numbers(other.printed), strict=False)
        return frozenset(
            index for index, (first, second) in enumerate(pairs) if not _are_close(first, second)
        )


def _same_tensors(old: RunValues, new: RunValues, ended_early: bool) -> bool:
    for process, before in old.tensors.items():
        after = new.tensors.get(process, [])
        if len(after) < len(before) or (len(after) > len(before) and not ended_early):
            return False
        if not all(map(_are_close, before, after)):
            return False
    return True


def _are_close(first: Summary, second: Summary) -> bool:
    return len(first) == len(second) and all(
        math.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE**1.5) or (math.isnan(a) and math.isnan(b))
        for a, b in zip(first, second, strict=True)
    )


def _printed_numbers(text: str) -> list[Summary]:
    lines = (_NO_VALUE.sub("", line) for line in text.splitlines() if not _ABOUT_THE_MACHINE.search(line))
    return [numbers for line in lines if (numbers := tuple(map(float, _NUMBER.findall(line))))]


@contextmanager
def values_recorded() -> Iterator[list[Summary]]:
    """Gives a list that fills as the program's layers are called and its optimizers step."""
    summaries: list[Summary] = []
    events = itertools.count()

    def record(tensors: Iterable[Tensor]) -> None:
        if (event := next(events)) < _ALWAYS_RECORDED or event % _STRIDE == 0:
            summaries.extend(map(_summary, tensors))

    def after_call(module: nn.Module, args: object, output: object) -> None:
        record(tensors_among(dict.values(output) if isinstance(output, dict) else [output]))

    def after_step(optimizer: torch.optim.Optimizer, *_arguments: object) -> None:
        record(weight for group in optimizer.param_groups for weight in group["params"])

    with register_module_forward_hook(after_call), register_optimizer_step_post_hook(after_step):
        yield summaries


def _summary(tensor: Tensor) -> Summary:
    # Sparse and quantized tensors, and those inside `vmap`, have no values that can be read like this.
    with disable_torch_function(), suppress(RuntimeError, TypeError):
        flat = tensor.detach().reshape(-1)
        sample = flat[:: max(1, len(flat) // _SAMPLES)]
        return len(flat), flat.abs().sum(dtype=torch.float64).item(), *map(float, sample.tolist())
    return ()


@contextmanager
def seeded() -> Iterator[None]:
    """Give a program that sets no seed the same random numbers in each run."""
    random.seed(0)
    torch.default_generator.manual_seed(0)
    patches = []
    with suppress(ImportError):
        import_module("numpy.random").seed(0)
        entropy, reason = random.Random(0).getrandbits, "`default_rng()` takes its seed from the system."
        patches.append(Patch(import_module("numpy.random.bit_generator"), "randbits", entropy, reason))
    with patched(patches):
        yield
