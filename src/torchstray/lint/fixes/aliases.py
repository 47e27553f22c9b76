"""Turning an alias of a registered tensor, or a container of aliases, into a property that looks it up."""

import ast

from torchstray.lint.diagnostic import Fix
from torchstray.lint.fixes.buffers import (
    attribute_of,
    block_around,
    make_local,
    moved_with_another,
    require_own_name,
    sole_container,
)
from torchstray.lint.fixes.rewrite import NoSureEditError, Rewrite, assignment_of, is_own_attribute, require
from torchstray.lint.flow.trace import SlotWrite
from torchstray.lint.flow.values import Data, Value
from torchstray.lint.safety.alias_claims import CanReadThrough
from torchstray.lint.safety.container_claims import CanRebuildContainer, Contents
from torchstray.lint.safety.names import NamePattern
from torchstray.lint.safety.properties import Property
from torchstray.lint.strays import StaticStray, later_stores


def _needs_only_self(node: ast.expr) -> bool:
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    return "self" in names and names <= {"self", "getattr"}


def _names_in(node: ast.expr) -> tuple[NamePattern, ...]:
    """The attributes that an expression reads."""
    found = [NamePattern(each.attr) for each in ast.walk(node) if isinstance(each, ast.Attribute)]
    calls = [each for each in ast.walk(node) if isinstance(each, ast.Call) and each.args]
    return (*found, *(NamePattern.of(each.args[-1]) for each in calls if _is_lookup(each)))


def _is_lookup(call: ast.Call) -> bool:
    return ast.unparse(call.func) in ("getattr", "self.get_buffer")


def _registration(value: Value, store: SlotWrite, spellings: list[ast.expr]) -> tuple[SlotWrite, ast.expr]:
    """The `register_buffer` call, in the function of `store`, given `value` as one of `spellings`."""
    registration = value.storage.store if type(value) is Data and value.storage and not value.view else None
    if registration is None or registration.name_node is None or registration.function is not store.function:
        raise NoSureEditError
    name = registration.name_node
    match registration.statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("self"), "register_buffer"), [_, given, *_])):
            looked_up = any(isinstance(each, ast.Call) and _is_lookup(each) for each in spellings)
            require(looked_up or ast.unparse(given) in map(ast.unparse, spellings))
            # The fix evaluates the name a second time.
            calls = (each for each in ast.walk(name) if isinstance(each, ast.Call))
            require(all(ast.unparse(each.func).endswith(("str", ".format", ".replace")) for each in calls))
            return registration, name
    raise NoSureEditError


def read_through(stray: StaticStray) -> Fix:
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
        setter = f"{target} = value" if assignable and _is_assigned(stray) else None
        looked_up = Property(
            attribute_of(stray, [store]), (rewrite.span(store.statement),), sources=_names_in(value)
        )
        claim = CanReadThrough(looked_up, rewrite.span(value), has_setter=setter is not None)
    else:
        target, setter, looked_up = _through_name(stray, rewrite)
        claim = CanReadThrough(looked_up, None, has_setter=True)
    methods = [f"@property\ndef {name}(self):\n\treturn {target}"]
    methods += [f"@{name}.setter\ndef {name}(self, value):\n\t{setter}"] if setter else []
    rewrite.add_methods(store, *methods)
    return rewrite.fix(moved_with_another(stray.slot.uses) or claim)


def _is_registered_later(store: SlotWrite) -> bool:
    storage = getattr(store.value, "storage", None)
    return bool(storage and storage.store and storage.store.statement.lineno > store.statement.lineno)


def _is_assigned(stray: StaticStray) -> bool:
    return bool(later_stores(stray.slot)) or any(
        isinstance(node, ast.AugAssign) and is_own_attribute(node.target, stray.slot.name)
        for node in ast.walk(stray.class_node)
    )


def _through_name(stray: StaticStray, rewrite: Rewrite) -> tuple[str, str, Property]:
    """Remember the buffer's name in place of its tensor. Gives the getter, the setter, and what they read."""
    store, name = stray.store, stray.slot.name
    registration, name_node = _registration(store.value, store, list(assignment_of(store, name)))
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
    statements = sorted((store.statement, registration.statement), key=block.index)
    new_names = () if literal else (NamePattern(key.removeprefix("self.")),)
    looked_up = Property(
        attribute_of(stray, [store]),
        tuple(map(rewrite.span, statements)),
        new_names,
        (NamePattern.of(name_node),),
    )
    if literal:
        return f"self.{literal}", f"self.{literal} = value", looked_up
    return f"getattr(self, {key})", f"setattr(self, {key}, value)", looked_up


def keep_names(stray: StaticStray) -> Fix:
    """Let a container hold the names of the buffers, and a property look them up."""
    container, statements = sole_container(stray)
    store, name = stray.store, stray.slot.name
    rewrite, (_, value) = Rewrite(store.file), assignment_of(store, name)
    attribute, definition = attribute_of(stray, [store]), tuple(map(rewrite.span, statements))
    risk = moved_with_another(stray.slot.uses)
    if len(statements) == 1 and _needs_only_self(value) and not container.changes:
        require(len(block_around(store)) > 1 and not store.branch)
        rewrite.remove(store.statement)
        rewrite.add_methods(store, f"@property\ndef {name}(self):\n\treturn {ast.unparse(value)}")
        looked_up = Property(attribute, definition, sources=_names_in(value))
        return rewrite.fix(risk or CanRebuildContainer(looked_up, rewrite.span(value), Contents.VIEWS))
    names = f"_{name.lstrip('_')}_names"
    require(len(container.nodes) == len(container.items) and not isinstance(value, ast.Name))
    require(names not in rewrite.source.lines_of(stray.class_node))
    sources = []
    for node, item in zip(container.nodes, container.items, strict=True):
        text = _name_of(node, item, store, rewrite)
        rewrite.replace(node, text)
        sources.append(NamePattern.of(ast.parse(f"({text})", mode="eval").body))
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
    looked_up = Property(attribute, definition, (NamePattern(names),), tuple(sources))
    return rewrite.fix(risk or CanRebuildContainer(looked_up, rewrite.span(value), Contents.BUFFERS))


def _name_of(node: ast.expr, item: Value, store: SlotWrite, rewrite: Rewrite) -> str:
    match node:
        case ast.Call(func=ast.Name(id="getattr"), args=[ast.Name(id="self"), name]):
            return rewrite.source.segment(name)
        case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr="get_buffer"), args=[name]):
            return rewrite.source.segment(name)
        case ast.Attribute(value=ast.Name(id="self"), attr=attribute):
            return f'"{attribute}"'
    registration, name_node = _registration(item, store, [node])
    # The name means the same here only if both are in one block, and nothing in it is assigned between them.
    block = block_around(registration)
    inside = [each for each in block if each.lineno <= node.lineno <= (each.end_lineno or 0)]
    require(
        isinstance(node, ast.Name)
        and inside
        and abs(block.index(inside[0]) - block.index(registration.statement)) == 1
    )
    return rewrite.source.segment(name_node)
