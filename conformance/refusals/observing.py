"""Sees which aten operators a call comes down to, and which of them fails."""

import json
from typing import Any

from torchstray.compat.autograd import running_node
from torchstray.compat.operators import OperatorMode, is_operator
from torchstray.devices.refusals.facts import facts_of, family_of
from torchstray.selfcheck.outcomes import describe_error


class OperatorLog(OperatorMode):
    """Each entry is JSON: an operator's family, its facts, its error, and the node if that is in backward."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_operator(func):
            return func(*args, **kwargs)
        entry = [family_of(func), facts_of(func, args, kwargs)]
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            node = running_node()
            self.entries.add(json.dumps([*entry, describe_error(error), node and node.name()]))
            raise
        self.entries.add(json.dumps([*entry, None, None]))
        return result
