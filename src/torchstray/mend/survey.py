"""All that one move needs to know, gathered before anything changes."""

import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import distributions, nn, optim

from torchstray.mend.routine import PlainTensors
from torchstray.mend.treatment import MovePolicy, Treatments, is_tensor
from torchstray.state.holding import REGISTERED_SLOTS, Reference, ReferenceKind
from torchstray.state.memos import MEMOISER
from torchstray.state.references import Node, ObjectGraph
from torchstray.state.walk import Walk

_VALUES = (distributions.Distribution, distributions.Transform)
# Optimizers keep these on the CPU on purpose, unless they are capturable or fused.
_HOST_STATE = ("step", "mu_product")


class MovePlan:
    """Holds nodes and no holdings, since those would keep every old tensor alive."""

    def __init__(self, routine: PlainTensors | None = None) -> None:
        self.routine = routine or PlainTensors()
        """What needs no node."""
        self.references = ObjectGraph()
        self.tensors: dict[Node, MovePolicy] = {}
        self.modules: dict[Node, None] = {}
        self.states: dict[Node | None, list[Node]] = {}
        """The optimizers' tensors, under the node of the parameter that they belong to, if it has one."""
        self._values: list[Node] = []

    def add(self, root: object, enters: Callable[[Reference], bool] = lambda holding: True) -> list[Node]:
        """Take in `root`, and give the nodes of what it holds. What `enters` refuses has no contents."""
        treatments = Treatments()
        found: dict[Node, None] = {}
        omitted = self.routine.omitted()

        def is_entered(holding: Reference) -> bool:
            return id(holding.value) not in omitted and treatments.enters(holding) and enters(holding)

        for holding in Walk(root, is_entered, omitted):
            treatment, kind = treatments.of(holding), type(holding.value)
            if treatment is MovePolicy.LEFT:
                continue
            node = self.references.add(holding)
            found[node] = None
            if is_tensor(holding.value):
                self.tensors[node] = _combined(self.tensors.get(node, treatment), treatment)
            elif issubclass(kind, nn.Module):
                self.modules[node] = None
            elif issubclass(kind, _VALUES):
                # Like tensors, these are values that other models may hold too.
                self._values.append(node)
        self._seat_released([node.value for node in found if node in self.tensors])
        return list(found)

    def _seat_released(self, tensors: list[Any]) -> None:
        for tensor, seat in self.routine.release(tensors):
            holder = Reference(seat.module)
            self.references.add(holder)
            node = self.references.add(Reference(tensor, holder, seat.slot, seat.key))
            node.route = Reference(None, Reference(None), seat.slot, seat.prefix + seat.key)
            self.tensors[node] = MovePolicy.REGISTERED

    def add_state_of(self, optimizer: optim.Optimizer) -> None:
        for index, (parameter, group) in enumerate(_parameters(optimizer)):
            state = optimizer.state.get(parameter)
            if not state:
                continue
            self._seat_released([parameter])
            on_host = () if group.get("capturable") or group.get("fused") else _HOST_STATE
            for holding in Walk(state):
                if holding.slot is ReferenceKind.ITEM and holding.key in on_host:
                    continue
                node = self.references.add(holding)
                if holding.parent is None:
                    node.route = Reference(
                        None,
                        Reference(None, None, ReferenceKind.ATTRIBUTE, "state"),
                        ReferenceKind.ITEM,
                        index,
                    )
                if is_tensor(node.value) and node not in self.tensors:
                    is_counter = node.value.dim() == 0 and (parameter.dim() > 0 or holding.key in _HOST_STATE)
                    self.tensors[node] = MovePolicy.UNCAST if is_counter else MovePolicy.CONSTANT
                    self.states.setdefault(self.references.find(parameter), []).append(node)

    def close(self, copied: Iterable[Node] = ()) -> None:
        """After the last addition. `copied`, and all that is in it, is never written to."""
        self.references.mark_shared([*self._values, *copied])
        self.references.keep_variables_of_hooks(self.all_modules())

    def all_modules(self) -> list[nn.Module]:
        return [*(node.value for node in self.modules), *self.routine.stock_layers.values()]

    def hidden_modules(self, among: Iterable[Node]) -> list[nn.Module]:
        return [
            node.value
            for node in among
            if node in self.modules
            and node.route.slot not in (ReferenceKind.ROOT, *REGISTERED_SLOTS)
            and id(node.value) not in self.routine.stock_layers
        ]


def _combined(first: MovePolicy, second: MovePolicy) -> MovePolicy:
    """A second name follows the registered one. Between strays, the more careful treatment wins."""
    return MovePolicy.REGISTERED if MovePolicy.REGISTERED in (first, second) else min(first, second)


def _parameters(optimizer: optim.Optimizer) -> Iterator[tuple[Any, dict[str, Any]]]:
    return ((parameter, group) for group in optimizer.param_groups for parameter in group["params"])


def memoisers_above(node: Node) -> Iterator[Any]:
    """The `lru_cache` functions that hold this node, at any depth."""
    seen, pending = {node}, [node]
    while pending:
        for place in pending.pop().places:
            if type(place.holder.value) is MEMOISER:
                yield place.holder.value
            elif place.holder.memoised and place.holder not in seen:
                seen.add(place.holder)
                pending.append(place.holder)


def is_global(memoiser: Any) -> bool:
    """Whether it remembers for every model that calls it: it is neither a method nor made for an instance."""
    function = memoiser.__wrapped__
    return type(function) is types.FunctionType and "." not in function.__qualname__
