"""A second reference to a buffer, or to a parameter's memory, which a move leaves pointing at the old one."""

import ast
from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, Fix
from torchstray.lint.fixes.buffers import block_around, make_local, require_own_name, sole_container
from torchstray.lint.fixes.rewrite import NoSureEditError, Rewrite, assignment_of, is_own_attribute, require
from torchstray.lint.flow.trace import SlotWrite, UseKind
from torchstray.lint.flow.values import Data, MemberKind, Value
from torchstray.lint.harm import GUESSED, LIKELY, PROVED
from torchstray.lint.rules.context import RuleContext, attempt, blame
from torchstray.lint.strays import StaticStray, StrayKind, later_stores
from torchstray.report.finding import Severity
from torchstray.rules import Rule


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for stray in context.of(StrayKind.ALIAS):
        if stray.mover or stray.is_carried:
            continue
        harm, storage = context.harm(stray), stray.tensors[0].storage
        what = "a buffer" if storage and storage.role is MemberKind.BUFFER else "a parameter's memory"
        writes = stray.slot.did(UseKind.WRITTEN)
        if writes and harm.severity is not Severity.ERROR:
            harm = PROVED.at(writes[0].site)
        elif harm.rank < LIKELY.rank and stray.slot.readers and _may_change(stray):
            harm = LIKELY.at(next((use.site for use in stray.slot.uses), None))
        if stray.slot.instance is not stray.instance:
            harm = harm.at_most(LIKELY)  # A helper object may look its tensors up again.
        if all(data.explicit_device for data in stray.tensors):
            harm = harm.at_most(GUESSED)  # A move to where it already is replaces nothing.
        yield blame(
            Rule.STALE_ALIAS,
            stray,
            harm,
            f"`{stray.name}` refers to {what}, and keeps the old tensor when {stray.owner} moves",
            fix=attempt(_read_through if stray.is_direct else _keep_names, stray),
        )


def _may_change(stray: StaticStray) -> bool:
    """Whether the original can come to differ from the alias: it trains, is loaded, or is written."""
    storage = stray.tensors[0].storage
    if not stray.is_direct and stray.slot.did(UseKind.MOVED):
        return False  # A container of settings, in which the code takes care of each.
    return storage is not None and (storage.store is None or storage.store.persistent)


def _needs_only_self(node: ast.expr) -> bool:
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    return "self" in names and names <= {"self", "getattr"}


def _registration(value: Value, store: SlotWrite) -> tuple[SlotWrite, ast.expr]:
    """The `register_buffer` call, in the function of `store`, that registered exactly `value`."""
    registration = value.storage.store if type(value) is Data and value.storage and not value.view else None
    if registration is None or registration.name_node is None or registration.function is not store.function:
        raise NoSureEditError
    return registration, registration.name_node


def _read_through(stray: StaticStray) -> Fix:
    require_own_name(stray)
    store, name = stray.store, stray.slot.name
    require([each for each in stray.slot.stores if each.before_move] == [store] and not store.branch)
    _, value = assignment_of(store, name)
    rewrite = Rewrite(store.file)
    if _needs_only_self(value) and not _is_registered_later(store):
        target = ast.unparse(value)
        assignable = isinstance(value, ast.Attribute) and not getattr(store.value, "view", False)
        require(len(block_around(store)) > 1 and (assignable or not _is_assigned(stray)))
        rewrite.remove(store.statement)
        setter = f"{target} = value" if assignable else None
    else:
        target, setter = _through_name(stray, rewrite)
    methods = [f"@property\ndef {name}(self):\n\treturn {target}"]
    methods += [f"@{name}.setter\ndef {name}(self, value):\n\t{setter}"] if setter else []
    rewrite.add_methods(store, *methods)
    return rewrite.fix()


def _is_registered_later(store: SlotWrite) -> bool:
    storage = getattr(store.value, "storage", None)
    return bool(storage and storage.store and storage.store.statement.lineno > store.statement.lineno)


def _is_assigned(stray: StaticStray) -> bool:
    return bool(later_stores(stray.slot)) or any(
        isinstance(node, ast.AugAssign) and is_own_attribute(node.target, stray.slot.name)
        for node in ast.walk(stray.class_node)
    )


def _through_name(stray: StaticStray, rewrite: Rewrite) -> tuple[str, str]:
    """Remember the buffer's name in place of its tensor. Gives the bodies of the getter and the setter."""
    store, name = stray.store, stray.slot.name
    registration, name_node = _registration(store.value, store)
    block = block_around(store)
    require(registration.statement in block and stray.slot.early_readers <= {store.function})
    literal = name_node.value if isinstance(name_node, ast.Constant) else None
    key = f"self._{name.lstrip('_')}_name"
    if not (isinstance(literal, str) and literal.isidentifier()):
        literal = None
        require(key not in rewrite.source.lines_of(stray.class_node))
        rewrite.insert_after(registration.statement, f"{key} = {rewrite.source.segment(name_node)}")
    if _is_registered_later(store):
        make_local(
            name,
            block[block.index(store.statement) : block.index(registration.statement) + 1],
            store,
            rewrite,
        )
    else:
        rewrite.remove(store.statement)
    if literal:
        return f"self.{literal}", f"self.{literal} = value"
    return f"getattr(self, {key})", f"setattr(self, {key}, value)"


def _keep_names(stray: StaticStray) -> Fix:
    """Let a container hold the names of the buffers, and a property look them up."""
    container, statements = sole_container(stray)
    store, name = stray.store, stray.slot.name
    rewrite, (_, value) = Rewrite(store.file), assignment_of(store, name)
    if len(statements) == 1 and _needs_only_self(value) and not container.changes:
        require(len(block_around(store)) > 1 and not store.branch)
        rewrite.remove(store.statement)
        rewrite.add_methods(store, f"@property\ndef {name}(self):\n\treturn {ast.unparse(value)}")
        return rewrite.fix()
    names = f"_{name.lstrip('_')}_names"
    require(len(container.nodes) == len(container.items) and not isinstance(value, ast.Name))
    require(names not in rewrite.source.lines_of(stray.class_node))
    for node, item in zip(container.nodes, container.items, strict=True):
        rewrite.replace(node, _name_of(node, item, store, rewrite))
    mentions = [node for each in statements for node in ast.walk(each) if is_own_attribute(node, name)]
    require(len(mentions) == 1 + len({change.statement for change in container.changes}))
    for mention in mentions:
        if isinstance(mention, ast.Attribute):
            rewrite.replace(mention, f"self.{names}")
    read = {
        "dict": f"{{key: getattr(self, name) for key, name in self.{names}.items()}}",
        "list": f"[getattr(self, name) for name in self.{names}]",
        "tuple": f"tuple(getattr(self, name) for name in self.{names})",
    }[container.kind]
    rewrite.add_methods(store, f"@property\ndef {name}(self):\n\treturn {read}")
    return rewrite.fix()


def _name_of(node: ast.expr, item: Value, store: SlotWrite, rewrite: Rewrite) -> str:
    match node:
        case ast.Call(func=ast.Name(id="getattr"), args=[ast.Name(id="self"), name]):
            return rewrite.source.segment(name)
        case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr="get_buffer"), args=[name]):
            return rewrite.source.segment(name)
        case ast.Attribute(value=ast.Name(id="self"), attr=attribute):
            return f'"{attribute}"'
    registration, name_node = _registration(item, store)
    # The name means the same here only if both are in one block, and nothing in it is assigned between them.
    block = block_around(registration)
    inside = [each for each in block if each.lineno <= node.lineno <= (each.end_lineno or 0)]
    require(
        isinstance(node, ast.Name)
        and inside
        and abs(block.index(inside[0]) - block.index(registration.statement)) == 1
    )
    return rewrite.source.segment(name_node)
