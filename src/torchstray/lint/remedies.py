"""Describing a stray that the source shows, as the remedies that `run` also uses need it."""

import ast
import re

from torchstray.lint.flow.trace import SlotScope, SlotWrite
from torchstray.lint.flow.values import Container, Function, Grad, Layer
from torchstray.lint.strays import StaticStray, later_stores
from torchstray.rules import Rule, remedies
from torchstray.rules.stray_remedies import Place, StrayCode, stray_remedy

_REGISTERED = re.compile(r"self\.([\w.]+\.(?:weight|bias|running_\w+))")


def remedy_for(rule: Rule, stray: StaticStray) -> str:
    slot, store = stray.slot, stray.store
    if slot.scope in (SlotScope.GLOBAL, SlotScope.DEFAULT):
        if type(store.value) is Layer:
            return remedies.register_layer(stray.name)
        return remedies.move_at_use(stray.name, "x.device", is_tensor=getattr(store.value, "tensor", False))
    name = slot.name if slot.scope is SlotScope.EXTRA else stray.name.partition(".")[0]
    grads = {data.grad for data in stray.tensors}
    code = StrayCode(
        name=name.rpartition(".")[2].strip("<>*") or "name",
        place=_place(stray),
        file=store.file.tree,
        method=_method(store) if store.owner else None,
        statement=store.statement,
        initial=next((_assigned(each) for each in slot.stores if _method(each) == "__init__"), None),
        is_updated=bool(later_stores(slot)) and not stray.mover,
        is_derived=Grad.DERIVED in grads,
        is_trainable=bool(grads & {Grad.ASKED, Grad.DEMOTED}) and not _original(stray),
        alias_of=_original(stray),
        layer=_layer_code(stray),
    )
    return stray_remedy(rule, code)


def _method(store: SlotWrite) -> str | None:
    return getattr(store.function, "name", None)


def _assigned(store: SlotWrite) -> ast.expr | None:
    return getattr(store.statement, "value", None)


def _place(stray: StaticStray) -> Place:
    value, scope = stray.store.value, stray.slot.scope
    if scope is SlotScope.MEMO:
        decorators = getattr(stray.store.statement, "decorator_list", ())
        return Place.CACHED_PROPERTY if any("prop" in ast.unparse(d) for d in decorators) else Place.MEMOISER
    if type(value) is Container and value.kind in ("list", "tuple", "dict"):
        inner = {item.kind for item in value.items if type(item) is Container}
        if not inner:
            return Place.DICT if value.kind == "dict" else Place.LIST
        return Place.INSIDE if "dict" in (value.kind, *inner) else Place.LIST_OF_LISTS
    if scope is SlotScope.CLASS:
        return Place.CLASS_ATTRIBUTE
    is_own = stray.is_direct and "." not in stray.name
    return Place.ATTRIBUTE if is_own or scope is SlotScope.EXTRA else Place.INSIDE


def _original(stray: StaticStray) -> str | None:
    """The path of the registered tensor that the stray shares memory with."""
    storage = stray.tensors[0].storage if stray.tensors else None
    if storage is None or storage.role is None:
        return None
    for slot in stray.instance.slots.values() if stray.instance else ():
        if storage.store in slot.stores and slot.name.isidentifier():
            return slot.name
    read = _REGISTERED.search(ast.unparse(stray.store.statement).partition(" = ")[2])
    return read[1] if read else None


def _layer_code(stray: StaticStray) -> str | None:
    value = stray.store.value
    if type(value) is Function and value.closure:
        return next((name for name, held in value.closure.names.items() if held in stray.layers), None)
    return f"self.{stray.name}" if "." in stray.name or type(value) is Layer else None
