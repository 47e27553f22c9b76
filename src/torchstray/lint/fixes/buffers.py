"""Turning an attribute, or a container in one, into non-persistent buffers."""

import ast
import re

from torchstray.lint.codebase import Span
from torchstray.lint.diagnostic import Fix
from torchstray.lint.fixes.rewrite import NoSureEditError, Rewrite, assignment_of, is_own_attribute, require
from torchstray.lint.flow.trace import SlotWrite, Use, UseKind
from torchstray.lint.flow.values import Container, Data, Value, is_none
from torchstray.lint.safety.attributes import ModuleAttribute
from torchstray.lint.safety.buffer_claims import CanBeBuffer
from torchstray.lint.safety.container_claims import CanRebuildContainer
from torchstray.lint.safety.names import NamePattern
from torchstray.lint.safety.properties import Property
from torchstray.lint.safety.verdict import Unsafe
from torchstray.lint.strays import StaticStray

_READING_METHODS = frozenset({"get", "items", "keys", "values", "copy", "index", "count"})
_FILLING_METHODS = frozenset({"append", "extend", "insert", "update"})


def seen_risk(stray: StaticStray) -> Unsafe | None:
    """What the linter has already seen that speaks against a buffer."""
    if stray.slot.did(UseKind.UPCAST) or any(data.precise for data in stray.tensors):
        return Unsafe("`half()` casts a buffer, and this one is kept in higher precision")
    return moved_with_another(stray.slot.uses)


def moved_with_another(uses: list[Use]) -> Unsafe | None:
    """Two CPU tensors that are combined and then moved fail once only one of them is on the device."""
    for use in uses:
        if use.kind is UseKind.MOVED and use.value and len(use.value.sources) > 1:
            line = use.site.file.source.locate(use.site.node.lineno).line
            return Unsafe(f"it is combined with another CPU tensor before line {line} moves the result")
    return None


def attribute_of(stray: StaticStray, edited: list[SlotWrite]) -> ModuleAttribute:
    """The stray's attribute, in the most basic of the classes that the fix edits."""
    owners = {store.owner for store in edited}
    cls = next(
        (each for each in reversed(stray.instance.cls.lineage if stray.instance else []) if each in owners),
        None,
    )
    if cls is None:
        raise NoSureEditError
    return ModuleAttribute(Span.of(cls.file, cls.node), stray.slot.name)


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
            is_first = all(earlier.excludes(store) for earlier in done)
            _register(store, slot.name, rewrite, is_first)
            done.append(store)
    claim = CanBeBuffer(
        attribute_of(stray, built or [stray.store]),
        in_constructor=frozenset(rewrite.span(store.statement) for store in built),
        later=frozenset(rewrite.span(store.statement) for store in slot.stores),
    )
    return rewrite.fix(seen_risk(stray) or claim)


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


def _register(store: SlotWrite, name: str, rewrite: Rewrite, is_first: bool) -> None:
    statement, source = store.statement, rewrite.source
    require(isinstance(statement, ast.Assign | ast.AnnAssign))
    require(any(is_own_attribute(node, name) for node in ast.walk(statement)))
    if not (isinstance(statement, ast.Assign) and [*map(ast.unparse, statement.targets)] == [f"self.{name}"]):
        # An annotation or a second target stays as it is, and assigns to a buffer declared before it.
        # Declaring it erases its value, so that is done only where it cannot have one yet.
        require(not any(isinstance(node, ast.For | ast.While) for node, _ in store.branch))
        if is_first:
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
    definition = tuple(map(rewrite.span, statements))
    rebuilt = Property(
        attribute_of(stray, [stray.store]), definition, new_names=(NamePattern(f"{stem}_", ""),)
    )
    _, value = assignment_of(stray.store, name)
    return rewrite.fix(seen_risk(stray) or CanRebuildContainer(rebuilt, rewrite.span(value)))
