"""The torch functions that do not simply run where their operands are."""

from torchstray.devices.backend import Function, Handler
from torchstray.devices.handlers import aliases, factories, host_arguments, moves, queries


def common_handlers() -> dict[Function, Handler]:
    """The handlers that every kind of device shares."""
    areas = (queries, factories, aliases, moves, host_arguments)
    return {function: handler for area in areas for function, handler in area.handlers().items()}
