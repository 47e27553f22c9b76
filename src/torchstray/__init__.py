"""Find, explain and fix what `model.to(device)` leaves behind, without a GPU.

Every name is imported on first use, so that the linter and an idle pytest plugin never load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchstray.auditing import audit as audit
    from torchstray.diagnose.simulating import simulate as simulate
    from torchstray.mend.buffers import BufferDict as BufferDict
    from torchstray.mend.buffers import BufferList as BufferList
    from torchstray.mend.moving import move as move
    from torchstray.mend.repairing import repair as repair
    from torchstray.plugins.excepthooks import install as install
    from torchstray.report.finding import Finding as Finding
    from torchstray.report.finding import Location as Location
    from torchstray.report.finding import Severity as Severity
    from torchstray.report.report import Report as Report
    from torchstray.report.report import StrayError as StrayError
    from torchstray.state.ignoring import ignore as ignore

__version__ = "0.1.0"

_HOMES = {
    "BufferDict": "mend.buffers",
    "BufferList": "mend.buffers",
    "Finding": "report.finding",
    "Location": "report.finding",
    "Report": "report.report",
    "Severity": "report.finding",
    "StrayError": "report.report",
    "audit": "auditing",
    "simulate": "diagnose.simulating",
    "ignore": "state.ignoring",
    "install": "plugins.excepthooks",
    "load_ipython_extension": "plugins.ipython",
    "unload_ipython_extension": "plugins.ipython",
    "move": "mend.moving",
    "repair": "mend.repairing",
}

__all__ = [name for name in _HOMES if not name.endswith("_ipython_extension")]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
