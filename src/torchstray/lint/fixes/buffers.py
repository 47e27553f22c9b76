"""Turning an attribute, or a container in one, into non-persistent buffers."""

import ast
import re

from torchstray.lint.diagnostic import Fix
from torchstray.lint.fixes.rewrite import NoSureEditError, Rewrite, assignment_of, is_own_attribute, require
from torchstray.lint.flow.trace import SlotWrite, UseKind
from torchstray.lint.flow.values import Container, Data, Value, is_none
from torchstray.lint.strays import StaticStray

_LOADED_ON_META = re.compile(r"PreTrainedModel|ModelMixin|\b(?:from|import) (?:transformers|diffusers)\b")
_READING_METHODS = frozenset({"get", "items", "keys", "values", "copy", "index", "count"})
_FILLING_METHODS = frozenset({"append", "extend", "insert", "update"})


def buffer_risk(stray: StaticStray) -> str:
    """What a new buffer would change, or nothing."""
    cls = stray.instance.cls if stray.instance else None
    from_pretrained = cls and (
        any(_LOADED_ON_META.search(base) for base in cls.foreign_bases)
        or any(name.endswith(("PreTrainedModel", "ModelMixin")) for name in stray.store.file.bindings)
        or "/transformers/" in stray.store.file.source.name
    )
    if from_pretrained:
        return "The fix is unsafe: `from_pretrained` leaves a non-persistent buffer unfilled."
    if stray.slot.did(UseKind.UPCAST) or any(data.precise for data in stray.tensors):
        return "The fix is unsafe: `half()` casts a buffer, and this one is kept in higher precision."
    if any(data.argument for data in stray.tensors):
        return "The fix is unsafe: a Parameter that is passed here would no longer be trained or saved."
    return ""


def require_own_name(stray: StaticStray) -> None:
    """The attribute is this module's alone, and nothing depends on its being absent or on the CPU."""
    slot, instance = stray.slot, stray.instance
    require(
        instance and slot.instance is instance and slot.name.isidentifier() and not slot.name.startswith("__")
    )
    require(
        instance and slot.name not in instance.cls.members and not slot.did(UseKind.PROBED, UseKind.NEEDS_CPU)
    )
    require(all(store.file is stray.store.file and store.ready for store in slot.stores))


def _is_tensor(value: Value) -> bool:
    return type(value) is Data and value.tensor


def _fits_a_buffer(value: Value) -> bool:
    return is_none(value) or (type(value) is Data and not (value.mixed or value.distribution))


def as_buffer(stray: StaticStray) -> Fix:
    """Register the attribute on every path. Later assignments then go to the buffer by themselves."""
    require_own_name(stray)
    slot, rewrite = stray.slot, Rewrite(stray.store.file)
    require(all(_fits_a_buffer(store.value) and not store.role for store in slot.stores))
    built = [store for store in slot.stores if store.before_move and store.entry == "__init__"]
    require(
        all(is_none(each.value) or each.value in stray.tensors or _is_tensor(each.value) for each in built)
    )
    if not built:
        _declare_in_constructor(stray, rewrite)
    done: list[SlotWrite] = []
    for store in built:
        if not any(earlier.encloses(store) or earlier.statement is store.statement for earlier in done):
            _register(store, slot.name, rewrite)
            done.append(store)
    return rewrite.fix(buffer_risk(stray))


def _declaration(name: str) -> str:
    return f'self.register_buffer("{name}", None, persistent=False)'


def _declare_in_constructor(stray: StaticStray, rewrite: Rewrite) -> None:
    instance = stray.instance
    constructor = instance and stray.store.owner and stray.store.owner.own.get("__init__")
    if not constructor or not isinstance(constructor.node, ast.FunctionDef):
        raise NoSureEditError
    # Its end must be reached on every path that builds an object.
    body = constructor.node.body
    require(not any(isinstance(node, ast.Return) for node in ast.walk(constructor.node)))
    require(not any(isinstance(node, ast.Raise) for node in body) and instance and instance.initialised)
    rewrite.insert_after(body[-1], _declaration(stray.slot.name))


def _register(store: SlotWrite, name: str, rewrite: Rewrite) -> None:
    statement, source = store.statement, rewrite.source
    require(isinstance(statement, ast.Assign | ast.AnnAssign))
    require(any(is_own_attribute(node, name) for node in ast.walk(statement)))
    if not (isinstance(statement, ast.Assign) and [*map(ast.unparse, statement.targets)] == [f"self.{name}"]):
        # An annotation or a second target stays as it is, and assigns to a buffer declared before it.
        rewrite.insert_before(statement, _declaration(name))
        return
    equals = re.compile(r"[\s)\\]*=[ \t]*(?:\\\s*)?").match(source.text, source.end(statement.targets[0]))
    if equals is None:
        raise NoSureEditError
    rewrite.splice(source.start(statement), equals.end(), f'self.register_buffer("{name}", ')
    rewrite.splice(source.end(statement), source.end(statement), ", persistent=False)")


def sole_container(stray: StaticStray) -> tuple[Container, list[ast.stmt]]:
    """A container that one stretch of the constructor makes and fills, and that stretch."""
    require_own_name(stray)
    slot, store = stray.slot, stray.store
    container = store.value
    if type(container) is not Container or container.kind not in ("list", "tuple", "dict"):
        raise NoSureEditError
    require(all(each.statement is store.statement for each in slot.stores) and store.entry == "__init__")
    require(slot.methods <= _READING_METHODS | _FILLING_METHODS and slot.early_readers <= {store.function})
    require(all(change.before_move and change.entry == "__init__" for change in container.changes))
    assignment_of(store, slot.name)
    block = block_around(store)
    start = block.index(store.statement)
    later = [change for change in container.changes if change.statement.lineno > store.statement.lineno]
    require(not later or all(change.function is store.function for change in container.changes))
    last_line = max((change.statement.lineno for change in later), default=store.statement.lineno)
    require(last_line <= (block[-1].end_lineno or 0))
    return container, [each for each in block[start:] if each is store.statement or each.lineno <= last_line]


def block_around(store: SlotWrite) -> list[ast.stmt]:
    for node in ast.walk(store.function or store.file.tree):
        for block in (getattr(node, "body", None), getattr(node, "orelse", None)):
            if isinstance(block, list) and store.statement in block:
                return block
    raise NoSureEditError


def make_local(name: str, statements: list[ast.stmt], store: SlotWrite, rewrite: Rewrite) -> str:
    """Let `statements` use a new local in place of `self.name`, and give its name."""
    taken = {
        node.id if isinstance(node, ast.Name) else node.arg
        for node in ast.walk(store.function or store.statement)
        if isinstance(node, ast.Name | ast.arg)
    }
    local = next((each for each in (name, f"{name}_value") if each not in taken), None)
    if local is None:
        raise NoSureEditError
    for node in (node for statement in statements for node in ast.walk(statement)):
        require(not isinstance(node, ast.JoinedStr) or f"self.{name}" not in ast.unparse(node))
        if isinstance(node, ast.Attribute) and is_own_attribute(node, name):
            rewrite.replace(node, local)
    return local


def as_buffers_behind_property(stray: StaticStray) -> Fix:
    container, statements = sole_container(stray)
    name, rewrite = stray.slot.name, Rewrite(stray.store.file)
    require(all(is_none(item) or (_is_tensor(item) and _fits_a_buffer(item)) for item in container.items))
    if len(statements) > 1:
        rewrite.insert_after(
            statements[-1], f"self.{name} = {make_local(name, statements, stray.store, rewrite)}"
        )
    stem = f"_{name.lstrip('_')}"
    buffer = f'f"{stem}_{{index}}"'
    if container.kind == "dict":
        read = f"{{key: getattr(self, {buffer}) for index, key in enumerate(self.{stem}_keys)}}"
        remember, tensors = f"self.{stem}_keys = list(tensors)", "tensors.values()"
    else:
        each = f"getattr(self, {buffer}) for index in range(self.{stem}_count)"
        read = f"[{each}]" if container.kind == "list" else f"tuple({each})"
        remember, tensors = f"self.{stem}_count = len(tensors)", "tensors"
    require(not re.search(rf"\b{stem}_(?:keys|count|\d|\{{)", rewrite.source.lines_of(stray.class_node)))
    rewrite.add_methods(
        stray.store,
        f"@property\ndef {name}(self):\n\treturn {read}",
        f"@{name}.setter\ndef {name}(self, tensors):\n\t{remember}"
        f"\n\tfor index, tensor in enumerate({tensors}):"
        f"\n\t\tself.register_buffer({buffer}, tensor, persistent=False)",
    )
    return rewrite.fix(buffer_risk(stray))
