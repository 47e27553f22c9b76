"""What only a view of the whole model can decide: who registers what, who is a parent, and who shares."""

import weakref
from collections import deque

from torch import nn

from torchstray.compat.modules import own_children, own_parameters
from torchstray.mend.members import is_member, is_vacant, own_references, refresh
from torchstray.mend.policy import is_memoised, is_module, is_on_class, is_tensor
from torchstray.mend.record import amend, record_of
from torchstray.mend.storage_groups import memory_key
from torchstray.mend.ties import note_holder
from torchstray.state.boundaries import contains
from torchstray.state.contents import unlisted_layers
from torchstray.state.ignoring import ignored_names
from torchstray.state.reference import Reference, ReferenceKind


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
            references = list(own_references(module))
            self.members.append((module, references))
            layers = [reference for reference in references if self._leads_to_layer(module, reference)]
            entries = [
                (reference.slot, (reference.value, module, self.path(module, reference)))
                for reference in layers
            ]
            pending.extendleft(entry for slot, entry in reversed(entries) if slot is ReferenceKind.CHILD)
            pending.extend(entry for slot, entry in entries if slot is not ReferenceKind.CHILD)

    @property
    def modules(self) -> list[nn.Module]:
        return [module for module, _ in self.members]

    def path(self, module: nn.Module, reference: Reference) -> str:
        return f"{self.paths[id(module)]}.{reference.path}".removeprefix(".")

    def is_above(self, value: object, module: nn.Module) -> bool:
        parent = self._parents[id(module)]
        while parent is not None and parent is not value:
            parent = self._parents[id(parent)]
        return parent is not None

    def _leads_to_layer(self, module: nn.Module, reference: Reference) -> bool:
        if reference.slot is ReferenceKind.CHILD:
            return True
        if not is_module(reference.value) or is_on_class(reference) or is_memoised(reference):
            return False
        return reference.path not in record_of(module).left and not contains(reference.value, self.root)


def assign_owners(tree: ModuleTree) -> None:
    """Give each hidden layer and trainable tensor one module that registers it."""
    owners = _registered_owners(tree)
    for module, references in tree.members:
        record = record_of(module)
        members = [reference for reference in references if is_member(reference, record)]
        parents = {reference.path for reference in members if tree.is_above(reference.value, module)}
        elsewhere = {
            reference.path
            for reference in members
            if (owner := owners.setdefault(id(reference.value), module)) is not module
            and not contains(module, owner)
        }
        watched = {reference.attribute.key for reference in members}
        watched |= {
            reference.key
            for reference in references
            if reference is reference.attribute and is_vacant(reference.value)
        }
        amend(
            module,
            left=record.left | parents,
            elsewhere=record.elsewhere | elsewhere,
            watched=record.watched | watched,
            last_seen=None,
        )
    for module in reversed(tree.modules):
        if record_of(module).watched:
            refresh(module)
    _link_sharers(tree)


def _registered_owners(tree: ModuleTree) -> dict[int, nn.Module]:
    owners: dict[int, nn.Module] = {}
    for module in tree.modules:
        registered = {**own_parameters(module), **own_children(module), **unlisted_layers(module)}
        for name, held in registered.items():
            if name not in ignored_names(module):
                owners.setdefault(id(held), module)
    return owners


def _link_sharers(tree: ModuleTree) -> None:
    """A child that moves by itself must also reach the references that other modules have to its memory."""
    users: dict[object, list[tuple[nn.Module, object]]] = {}
    for module, references in tree.members:
        for reference in references:
            if is_tensor(reference.value) and not is_on_class(reference):
                note_holder(reference.value, module, tree.paths)
                users.setdefault(memory_key(reference.value) or id(reference.value), []).append(
                    (module, reference.value)
                )
    sharers: dict[int, nn.Module] = {}
    for uses in users.values():
        # One parameter needs no help: it changes in place, wherever it is held.
        is_one_parameter = all(held is uses[0][1] and isinstance(held, nn.Parameter) for _, held in uses)
        if not is_one_parameter and any(module is not uses[0][0] for module, _ in uses):
            sharers |= {id(module): module for module, _ in uses}
    if sharers:
        link = weakref.ref(tree.root)
        for module in sharers.values():
            amend(module, root=link, sharers=())
        amend(tree.root, root=link, sharers=tuple(map(weakref.ref, sharers.values())))
