"""What only a view of the whole model can decide: who registers what, who is a parent, and who shares."""

import weakref
from collections import deque

from torch import nn

from torchstray.compat.modules import own_children, own_parameters
from torchstray.mend.bundles import memory_key
from torchstray.mend.members import is_member, is_module, is_vacant, own_holdings, refresh
from torchstray.mend.record import amend, record_of
from torchstray.mend.treatment import is_memoised, is_on_class, is_tensor
from torchstray.state.boundaries import contains
from torchstray.state.contents import unlisted_layers
from torchstray.state.holding import Reference, ReferenceKind
from torchstray.state.ignoring import ignored_names


class ModuleTree:
    """The modules of one model, registered ones first, each with what it holds by itself."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.members: list[tuple[nn.Module, list[Reference]]] = []
        self.paths: dict[int, str] = {}
        """From the root to each module, by id."""
        self._parents: dict[int, nn.Module | None] = {}
        pending: deque[tuple[nn.Module, nn.Module | None, str]] = deque([(root, None, "")])
        while pending:
            module, parent, path = pending.popleft()
            if id(module) in self.paths:
                continue
            self.paths[id(module)], self._parents[id(module)] = path, parent
            holdings = list(own_holdings(module))
            self.members.append((module, holdings))
            layers = [holding for holding in holdings if self._leads_to_layer(module, holding)]
            entries = [
                (holding.slot, (holding.value, module, self.path(module, holding))) for holding in layers
            ]
            pending.extendleft(entry for slot, entry in reversed(entries) if slot is ReferenceKind.CHILD)
            pending.extend(entry for slot, entry in entries if slot is not ReferenceKind.CHILD)

    @property
    def modules(self) -> list[nn.Module]:
        return [module for module, _ in self.members]

    def path(self, module: nn.Module, holding: Reference) -> str:
        return f"{self.paths[id(module)]}.{holding.path}".removeprefix(".")

    def is_above(self, value: object, module: nn.Module) -> bool:
        parent = self._parents[id(module)]
        while parent is not None and parent is not value:
            parent = self._parents[id(parent)]
        return parent is not None

    def _leads_to_layer(self, module: nn.Module, holding: Reference) -> bool:
        if holding.slot is ReferenceKind.CHILD:
            return True
        if not is_module(holding.value) or is_on_class(holding) or is_memoised(holding):
            return False
        return holding.path not in record_of(module).left and not contains(holding.value, self.root)


def settle(household: ModuleTree) -> None:
    """Give each hidden layer and trainable tensor one module that registers it."""
    homes = _registered_homes(household)
    for module, holdings in household.members:
        record = record_of(module)
        members = [holding for holding in holdings if is_member(holding, record)]
        parents = {holding.path for holding in members if household.is_above(holding.value, module)}
        elsewhere = {
            holding.path
            for holding in members
            if (home := homes.setdefault(id(holding.value), module)) is not module
            and not contains(module, home)
        }
        watched = {holding.attribute.key for holding in members}
        watched |= {
            holding.key for holding in holdings if holding is holding.attribute and is_vacant(holding.value)
        }
        amend(
            module,
            left=record.left | parents,
            elsewhere=record.elsewhere | elsewhere,
            watched=record.watched | watched,
            last_seen=None,
        )
    for module in reversed(household.modules):
        if record_of(module).watched:
            refresh(module)
    _link_sharers(household)


def _registered_homes(household: ModuleTree) -> dict[int, nn.Module]:
    homes: dict[int, nn.Module] = {}
    for module in household.modules:
        registered = {**own_parameters(module), **own_children(module), **unlisted_layers(module)}
        for name, held in registered.items():
            if name not in ignored_names(module):
                homes.setdefault(id(held), module)
    return homes


def _link_sharers(household: ModuleTree) -> None:
    """A child that moves by itself must also reach the references that other modules have to its memory."""
    users: dict[object, list[tuple[nn.Module, object]]] = {}
    for module, holdings in household.members:
        for holding in holdings:
            if is_tensor(holding.value) and not is_on_class(holding):
                users.setdefault(memory_key(holding.value) or id(holding.value), []).append(
                    (module, holding.value)
                )
    sharers: dict[int, nn.Module] = {}
    for uses in users.values():
        # One parameter needs no help: it changes in place, wherever it is held.
        is_one_parameter = all(held is uses[0][1] and isinstance(held, nn.Parameter) for _, held in uses)
        if not is_one_parameter and any(module is not uses[0][0] for module, _ in uses):
            sharers |= {id(module): module for module, _ in uses}
    if sharers:
        link = weakref.ref(household.root)
        for module in sharers.values():
            amend(module, root=link, sharers=())
        amend(household.root, root=link, sharers=tuple(map(weakref.ref, sharers.values())))
