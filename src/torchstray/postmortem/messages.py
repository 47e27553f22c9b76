"""What the text of an error says about devices. torch has no class for these errors."""

import re
from dataclasses import dataclass
from enum import Enum, auto

import torch

from torchstray.diagnose.findings import first_line


class ErrorKind(Enum):
    NO_VALUES = auto()
    """A value was asked of a tensor on meta."""
    NOT_ON_HOST = auto()
    """A tensor on an accelerator was handed to NumPy."""
    GRADIENT = auto()
    """The forward pass accepted a mix, and the backward pass cannot deliver its gradient."""
    INDEX = auto()
    MIX = auto()


_PATTERNS = {
    ErrorKind.NO_VALUES: r"out of meta tensor|called on meta tensors|can't convert meta device",
    ErrorKind.NOT_ON_HOST: r"can't convert \S+ device type tensor to numpy",
    ErrorKind.GRADIENT: r"invalid gradient at index \d+ - expected device",
    ErrorKind.INDEX: r"indices should be either on",
    ErrorKind.MIX: (
        r"same (gpu )?device|different devices?|two devices|expected device|to have (device|\S+ device)"
        r"|expected to be on|xla tensor|is on cpu, but expected|not been allocated on mps"
        r"|input type \(\S+\) and \w+ type"
    ),
}
"""The first that matches counts."""

_TYPES = "cpu|cuda|xla|meta|mps|xpu|hpu|npu|mtia"
# As in `cuda:1`, `torch.cuda.FloatTensor` and `XLAFloatType`. A type with no device in its name is the CPU's.
_DEVICE = re.compile(
    rf"\b(?P<type>{_TYPES})(?::(?P<index>\d+)|\b|(?=\w+Type\b))|\btorch\.[a-z0-9]+Tensor\b", re.IGNORECASE
)
_ERRORS = (RuntimeError, TypeError, ValueError)


@dataclass(frozen=True)
class ParsedError:
    kind: ErrorKind
    devices: tuple[torch.device, ...]
    """Those that the text names, in its order. It may leave out an index, or name none at all."""

    @property
    def is_certain(self) -> bool:
        """Otherwise the text may be about something else, as in "the same device and the same dtype"."""
        return len(self.devices) > 1 or self.kind not in (ErrorKind.MIX, ErrorKind.NO_VALUES)


def parse_error(error: BaseException) -> ParsedError | None:
    if not isinstance(error, _ERRORS):
        return None
    text = first_line(error)
    kind = next((each for each, words in _PATTERNS.items() if re.search(words, text, re.IGNORECASE)), None)
    if kind is None:
        return None
    named = dict.fromkeys(filter(None, map(_device, _DEVICE.finditer(text))))
    indexed = {device.type for device in named if device.index is not None}
    devices = tuple(each for each in named if each.index is not None or each.type not in indexed)
    # Types that differ on one device differ in dtype.
    return None if text.startswith("Input type") and len(devices) < 2 else ParsedError(kind, devices)


def _device(match: re.Match[str]) -> torch.device | None:
    name = (match["type"] or "cpu").lower()
    try:
        return torch.device(f"{name}:{match['index']}" if match["index"] else name)
    except RuntimeError:  # A backend that this build of torch does not know.
        return None
