"""Estimates what would fit: a smaller batch, or a larger card."""

import ast
import linecache
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torchstray.analysis.source import tree_of
from torchstray.devices.cards import CARDS, GpuSpec
from torchstray.devices.cuda.memory.gpu import GpuMemory
from torchstray.report.finding import Location
from torchstray.report.memory import RESERVED_ERROR, DeviceMemory, MemoryKind

_BATCH = re.compile(r"batch(?!es|_first|norm)|(?<![a-z])(bs|bsz)(?![a-z])", re.IGNORECASE)
_ROOM_FOR_GAPS = 0.9
"""A new batch size leaves other gaps between the blocks, so only this share of the card is counted on."""
_FIRST_WITH_EVERY_KERNEL = (8, 0)


@dataclass(frozen=True)
class BatchSetting:
    """A number in the source that sets the batch size."""

    location: Location
    number: ast.Constant

    def changed_to(self, batch: int) -> str:
        line = linecache.getline(self.location.file, self.location.line).encode()
        before, after = line[: self.number.col_offset], line[self.number.end_col_offset :]
        return f"{before.decode()}{batch}{after.decode()}".strip()


def batch_that_fits(gpu: GpuMemory, summary: DeviceMemory, batch: int) -> int:
    """0 if none does. Activations, and the gaps between blocks, are taken to grow with the batch."""
    activations = summary.by_kind[MemoryKind.ACTIVATIONS]
    fixed = summary.peak_allocated - activations
    room = _ROOM_FOR_GAPS * gpu.allocator.limit - fixed
    if not activations or fixed_need(summary) > (1 - RESERVED_ERROR) * gpu.allocator.limit:
        return 0
    fitting = min(int(batch * room / (summary.peak_reserved - fixed)), batch - 1)
    return fitting - fitting % 8 if fitting > 16 else max(fitting, 0)


def fixed_need(summary: DeviceMemory) -> int:
    """The most that was ever held apart from activations."""
    moments = [summary.by_kind, *(sample.by_kind for sample in summary.timeline)]
    return max(sum(by_kind.values()) - by_kind[MemoryKind.ACTIVATIONS] for by_kind in moments)


def smallest_card(card: GpuSpec, reserved: int) -> str | None:
    """Of those with room to spare, and with the kernels that `card` has."""
    oldest = min((card.major, card.minor), _FIRST_WITH_EVERY_KERNEL)
    fitting = [
        name
        for name, other in CARDS.items()
        if (other.major, other.minor) >= oldest and reserved <= (1 - RESERVED_ERROR) * other.usable_memory
    ]
    return min(fitting, key=lambda name: CARDS[name].total_memory, default=None)


def batch_setting(files: Iterable[str], batch: int) -> BatchSetting | None:
    """Where the number is given under a name like `batch_size`, if that is in just one place."""
    found = {
        (file, number.lineno): BatchSetting(Location(file, number.lineno), number)
        for file in files
        for node in ast.walk(tree_of(file) or ast.Pass())
        for value in _batch_values(node)
        for number in ast.walk(value)
        if isinstance(number, ast.Constant) and type(number.value) is int and number.value == batch
    }
    return next(iter(found.values())) if len(found) == 1 else None


def _batch_values(node: ast.AST) -> Iterator[ast.AST]:
    match node:
        case ast.Assign([ast.Tuple(names)], ast.Tuple(values)):
            yield from _named_batch(zip(names, values, strict=False))
        case ast.Assign([name], value) | ast.AnnAssign(name, _, ast.expr() as value):
            if not isinstance(value, ast.Call) or ast.unparse(value.func) == "int":
                yield from _named_batch([(name, value)])
        case ast.Dict(keys, values):
            yield from _named_batch(zip(keys, values, strict=True))
        case ast.Call(_, [ast.Constant(str()) as flag, *_], keywords) if _BATCH.search(str(flag.value)):
            yield from (keyword.value for keyword in keywords if keyword.arg == "default")
        case ast.keyword(str(name), value) if _BATCH.search(name):
            yield value


def _named_batch(pairs: Iterable[tuple[ast.AST | None, ast.AST]]) -> Iterator[ast.AST]:
    return (value for name, value in pairs if name is not None and _BATCH.search(ast.unparse(name)))
