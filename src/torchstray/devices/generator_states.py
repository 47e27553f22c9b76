"""CUDA's random state, a seed and an offset in 16 bytes, for a generator that is really the CPU's.

The CPU's state has about 5,000 bytes. So the offset does not count draws: it is a hash that names one state.
The whole state follows the 16 bytes in their storage, and so goes with them through `torch.save`, pickle and
`deepcopy`. For a copy of the 16 bytes alone, the running simulation remembers the latest states.
"""

import hashlib
import struct

from torch import Generator, Tensor

from torchstray.compat.backing import bytes_of, tensor_of, untyped_storage
from torchstray.compat.storage import disable_torch_function
from torchstray.devices import machine as machines

_SHORT = struct.Struct("<QQ")
SHORT_BYTES = _SHORT.size
_START = struct.Struct("<Q8sQQQQQ")
"""Of the CPU's state: seed, flags, position, and four words of 32 bits. The last three can hold an offset."""
_HOLDS_OFFSET = 0x0FF5E7
_WORD = 1 << 32
_MOST_REMEMBERED = 256


class _Latest(dict[bytes, bytes]):
    """Whole states by their 16 bytes. It is a part of the machine."""


def shortened(whole_state: Tensor) -> Tensor:
    whole = bytes_of(whole_state)
    short, latest = _short(whole), _latest()
    latest.pop(short, None)
    latest[short] = whole
    if len(latest) > _MOST_REMEMBERED:
        del latest[next(iter(latest))]
    return tensor_of(short + whole, length=SHORT_BYTES)


def whole_state_of(short_state: Tensor) -> Tensor:
    short = bytes_of(short_state)
    with disable_torch_function():
        rest = bytes_of(untyped_storage(short_state))[SHORT_BYTES:]
    if len(rest) == Generator().get_state().numel() and _short(rest) == short:
        return tensor_of(rest)
    return state_at(*_SHORT.unpack(short))


def offset_of(short_state: Tensor) -> int:
    offset: int = _SHORT.unpack(bytes_of(short_state))[1]
    return offset


def state_at(seed: int, offset: int) -> Tensor:
    """The whole state that these name. One that is not remembered depends only on the two numbers."""
    if offset % 4:
        raise RuntimeError("offset must be a multiple of 4")
    short = _SHORT.pack(seed, offset)
    if short in _latest():
        return tensor_of(_latest()[short])
    if offset == 0:
        return Generator().manual_seed(seed).get_state()
    whole = bytearray(bytes_of(Generator().manual_seed(_hash(short)).get_state()))
    _, flags, position, first, *_ = _START.unpack_from(whole)
    _START.pack_into(whole, 0, seed, flags, position, first, _HOLDS_OFFSET, *divmod(offset, _WORD))
    return tensor_of(whole)


def _short(whole: bytes) -> bytes:
    seed, _, position, _, mark, high, low = _START.unpack_from(whole)
    if position > 0:
        return _SHORT.pack(seed, 4 * _hash(whole))
    # Nothing has been drawn yet.
    return _SHORT.pack(seed, high * _WORD + low if mark == _HOLDS_OFFSET else 0)


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest())


def _latest() -> _Latest:
    return machines.running.part(_Latest) if machines.running else _Latest()
