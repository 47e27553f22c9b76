"""Describing a stray of a live model as its source keeps it, which is all that its remedy needs."""

import ast

from torch import nn

from torchstray.analysis.classes import source_of
from torchstray.analysis.source import statement_at, tree_of
from torchstray.analysis.strays import Stray
from torchstray.rules.remedies import REPAIR
from torchstray.rules.stray_remedies import Place, StrayCode, stray_remedy
from torchstray.state.reference import Reference, ReferenceKind


def remedy_for(stray: Stray) -> str:
    origin, attribute = stray.origin, stray.subject.attribute
    if origin.in_library and stray.derived_from is None:
        return REPAIR
    name, store = str(attribute.key), origin.store if origin.is_own else None
    stores = source_of(type(stray.subject.owner)).stores
    prefix = f"{attribute.parent.path}." if attribute.parent else ""
    code = StrayCode(
        name=name,
        place=_place(stray),
        file=tree_of(origin.location.file) if origin.location else None,
        method=store.method if store else None,
        statement=store.statement if store else statement_at(origin.location),
        initial=next((s.value for s in stores if s.method == "__init__" and s.chain == (name,)), None),
        is_updated=origin.is_updated,
        is_derived=stray.derived_from is not None,
        is_trainable=bool(stray.trainable),
        alias_of=stray.aliased_path and stray.aliased_path.removeprefix(prefix),
        layer=_layer_code(stray.subject),
    )
    return stray_remedy(stray.rule, code)


def _place(stray: Stray) -> Place:
    subject, attribute, store = stray.subject, stray.subject.attribute, stray.origin.store
    if subject is attribute:
        if store and isinstance(store.statement, ast.FunctionDef):
            return Place.CACHED_PROPERTY
        return Place.CLASS_ATTRIBUTE if attribute.slot is ReferenceKind.CLASS_ATTRIBUTE else Place.ATTRIBUTE
    if any(step.slot is ReferenceKind.MEMO for step in subject.lineage()):
        return Place.MEMOISER
    parent, is_dict = subject.parent, isinstance(attribute.value, dict)
    if parent is attribute and subject.slot is ReferenceKind.ITEM:
        return Place.DICT if is_dict else Place.LIST
    is_nested = parent and parent.parent is attribute and isinstance(parent.value, list | tuple)
    if parent and is_nested and not is_dict and all(isinstance(item, nn.Module) for item in parent.value):
        return Place.LIST_OF_LISTS
    return Place.INSIDE


def _layer_code(subject: Reference) -> str | None:
    """None for an item: registering that one would leave its container's other layers."""
    if subject.parent and subject.slot is ReferenceKind.CELL:
        return str(subject.parent.value.__code__.co_freevars[subject.key])
    if any(step.slot is ReferenceKind.ITEM for step in subject.lineage()):
        return None
    return f"self.{subject.path_from(subject.attribute.parent)}"
