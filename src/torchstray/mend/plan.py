"""All that one move needs to know, gathered before anything changes."""

import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn, optim

from torchstray.mend.plain_tensors import PlainTensors
from torchstray.mend.policy import MovePolicy, Policies, is_no_module, is_tensor
from torchstray.state.contents import MEMOISER
from torchstray.state.hooks import hook_constants
from torchstray.state.object_graph import Node, ObjectGraph
from torchstray.state.reference import DISTRIBUTIONS, REGISTERED_SLOTS, Reference, ReferenceKind
from torchstray.state.walk import Walk

# Optimizers keep these on the CPU on purpose, unless they are capturable or fused.
_HOST_STATE = ("step", "mu_product")


class MovePlan:
    """Holds nodes and no references, since those would keep every old tensor alive."""

    def __init__(self, plain: PlainTensors | None = None) -> None:
        self.plain = plain or PlainTensors()
        """What needs no node."""
        self.graph = ObjectGraph()
        self.tensors: dict[Node, MovePolicy] = {}
        self.modules: dict[Node, None] = {}
        self.states: dict[tuple[Node | None, ...], list[Node]] = {}
        """The optimizers' tensors, under the nodes of the parameters that they follow."""
        self._values: list[Node] = []

    def add(self, root: object, enters: Callable[[Reference], bool] = lambda reference: True) -> list[Node]:
        """Take in `root`, and give the nodes of what it holds. What `enters` refuses has no contents."""
        policies = Policies()
        omitted = self.plain.omitted()

        def is_entered(reference: Reference) -> bool:
            return id(reference.value) not in omitted and policies.enters(reference) and enters(reference)

        return self._add_all(Walk(root, is_entered, omitted), policies)

    def add_hooks_of(self, modules: Iterable[nn.Module]) -> list[Node]:
        """Take in the constants that these modules' hooks hold, and give their nodes."""
        constants = [constant.reference for module in modules for constant in hook_constants(module)]
        return self._add_all(_with_holders(constants), Policies())

    def _add_all(self, references: Iterable[Reference], policies: Policies) -> list[Node]:
        found: dict[Node, None] = {}
        for reference in references:
            policy, kind = policies.of(reference), type(reference.value)
            if policy is MovePolicy.LEFT:
                continue
            node = self.graph.add(reference)
            found[node] = None
            if is_tensor(reference.value):
                self.tensors[node] = _combined(self.tensors.get(node, policy), policy)
            elif issubclass(kind, nn.Module):
                self.modules[node] = None
            elif issubclass(kind, DISTRIBUTIONS):
                # Like tensors, these are values that other models may hold too.
                self._values.append(node)
        self._add_released([node.value for node in found if node in self.tensors])
        return list(found)

    def _add_released(self, tensors: list[Any]) -> None:
        for tensor, slot in self.plain.release(tensors):
            holder = Reference(slot.module)
            self.graph.add(holder)
            node = self.graph.add(Reference(tensor, holder, slot.kind, slot.key))
            node.route = Reference(None, Reference(None), slot.kind, slot.prefix + slot.key)
            self.tensors[node] = MovePolicy.REGISTERED

    def add_optimizer(self, optimizer: optim.Optimizer) -> None:
        """Take in its state and its own attributes, and those of any optimizer that it wraps."""
        optimizers = [optimizer]
        for each in optimizers:
            inner = (held for held in vars(each).values() if isinstance(held, optim.Optimizer))
            optimizers += [held for held in inner if held not in optimizers]
            self._add_state_of(each)
            self._add_attributes_of(each)

    def _add_attributes_of(self, optimizer: optim.Optimizer) -> None:
        """Such as the slow weights of Lookahead. Scalars work on the CPU, and are often wanted there."""
        parameters = [parameter for parameter, _ in _parameters(optimizer)]
        skipped = {id(optimizer.state), *map(id, parameters)}
        tensors = [
            reference
            for reference in Walk(
                optimizer, lambda each: id(each.value) not in skipped and is_no_module(each)
            )
            if is_tensor(tensor := reference.value) and id(tensor) not in skipped
            if tensor.dim() and not isinstance(tensor, nn.Parameter)
        ]
        if tensors:
            self._add_released(parameters)
            nodes = [
                node for node in self._add_all(_with_holders(tensors), Policies()) if node in self.tensors
            ]
            self.states.setdefault(tuple(map(self.graph.find, parameters)), []).extend(nodes)

    def _add_state_of(self, optimizer: optim.Optimizer) -> None:
        for index, (parameter, group) in enumerate(_parameters(optimizer)):
            state = optimizer.state.get(parameter)
            if not state:
                continue
            self._add_released([parameter])
            on_host = () if group.get("capturable") or group.get("fused") else _HOST_STATE
            for reference in Walk(state):
                if reference.slot is ReferenceKind.ITEM and reference.key in on_host:
                    continue
                node = self.graph.add(reference)
                if reference.parent is None:
                    node.route = Reference(
                        None,
                        Reference(None, None, ReferenceKind.ATTRIBUTE, "state"),
                        ReferenceKind.ITEM,
                        index,
                    )
                if is_tensor(node.value) and node not in self.tensors:
                    is_counter = node.value.dim() == 0 and (
                        parameter.dim() > 0 or reference.key in _HOST_STATE
                    )
                    self.tensors[node] = MovePolicy.UNCAST if is_counter else MovePolicy.CONSTANT
                    self.states.setdefault((self.graph.find(parameter),), []).append(node)

    def close(self, copied: Iterable[Node] = ()) -> None:
        """After the last addition. `copied`, and all that is in it, is never written to."""
        self.graph.mark_shared([*self._values, *copied])
        self.graph.keep_variables_of_hooks(self.all_modules())

    def all_modules(self) -> list[nn.Module]:
        return [*(node.value for node in self.modules), *self.plain.stock_layers.values()]

    def hidden_modules(self, among: Iterable[Node]) -> list[nn.Module]:
        return [
            node.value
            for node in among
            if node in self.modules
            and node.route.slot not in (ReferenceKind.ROOT, *REGISTERED_SLOTS)
            and id(node.value) not in self.plain.stock_layers
        ]


def _with_holders(references: Iterable[Reference]) -> Iterable[Reference]:
    """Each after the references on the way to it."""
    return dict.fromkeys(step for each in references for step in reversed(list(each.lineage())))


def _combined(first: MovePolicy, second: MovePolicy) -> MovePolicy:
    """A second name follows the registered one. Between strays, the more careful policy wins."""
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
