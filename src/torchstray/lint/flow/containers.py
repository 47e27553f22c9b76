"""Lists, tuples, dicts and the builtins that pass their elements on."""

import ast

from torchstray.lint.flow.contents import element_of, items_of, mentions_device, read_from
from torchstray.lint.flow.frame import Arguments, Frame
from torchstray.lint.flow.joins import MAX_ITEMS, join_all
from torchstray.lint.flow.values import UNKNOWN, Const, Container, Data, Device, Layer, Plain, Value, name_in

_KINDS = {
    **dict.fromkeys(("list", "sorted", "collections.deque"), "list"),
    **dict.fromkeys(("reversed", "iter", "itertools.chain"), "iterator"),
    "tuple": "tuple",
    "set": "set",
}
_DICTS = frozenset({"dict", "collections.OrderedDict", "collections.defaultdict"})
_RECORDS = frozenset({"types.SimpleNamespace", "argparse.Namespace"})
_NUMBERS = frozenset({"len", "int", "float", "bool", "round", "isinstance", "callable", "any", "all", "id"})


def pair(*items: Value) -> Container:
    return Container("tuple", list(items), exact=True)


def call_builtin(name: str, arguments: Arguments, frame: Frame) -> Value | None:
    """The result of a builtin or a standard container's constructor. None if `name` is neither."""
    first = arguments.get(0)
    if name in _NUMBERS or name.startswith("math."):
        return Plain.NUMBER
    if name in _KINDS:
        return _collected(_KINDS[name], arguments, frame)
    if name in _DICTS or name in _RECORDS:
        return _mapping("dict" if name in _DICTS else "record", arguments, frame)
    if name == "range":
        return Container("iterator", [Plain.NUMBER])
    if name in ("enumerate", "zip"):
        elements = [element_of(each, frame) for each in arguments.positional]
        return Container(
            "iterator", [pair(Plain.NUMBER, *elements[:1]) if name == "enumerate" else pair(*elements)]
        )
    if name == "next":
        return element_of(first, frame)
    if name in ("str", "repr"):
        return first if type(first) is Device else Plain.TEXT
    if name == "slice":
        return Plain.SLICE
    return None


def _collected(kind: str, arguments: Arguments, frame: Frame) -> Value:
    items: list[Value] = []
    for given in arguments.positional:
        spread = type(given) is Container and given.kind != "dict"
        items += items_of(given, frame) if type(given) is Container and spread else [element_of(given, frame)]
    first = arguments.get(0)
    nodes = list(first.nodes) if type(first) is Container and first.kind == "iterator" else []
    return Container(kind, items[:MAX_ITEMS], nodes=nodes)


def _mapping(kind: str, arguments: Arguments, frame: Frame) -> Container:
    result = Container(kind, list(arguments.named.values()), [Const(key) for key in arguments.named])
    result.exact = not arguments.positional and not arguments.open
    first = arguments.get(0)
    if type(first) is Container and first.kind == "dict":
        result.items += items_of(first, frame)
        result.keys += first.keys
    elif type(first) is Container:
        for entry in items_of(first, frame):
            if type(entry) is Container and len(entry.items) == 2:
                result.keys.append(entry.items[0])
                result.items.append(entry.items[1])
    return result


def item(container: Container, key: Value, frame: Frame) -> Value:
    """`container[key]`, or a record's field."""
    if key is Plain.SLICE:
        return Container(container.kind, list(items_of(container, frame)))
    if container.exact and type(key) is Const:
        if container.keys:
            keys = [each.value if type(each) is Const else each for each in container.keys]
            position = keys.index(key.value) if key.value in keys else key.value
        else:
            position = key.value
        if type(position) is int and -len(container.items) <= position < len(container.items):
            return read_from(container.holder, container.items[position], frame)
    items = items_of(container, frame)
    if _is_literal_key(key) and items and len(container.keys) == len(container.items) == len(items):
        found = [each for name, each in zip(container.keys, items, strict=True) if _may_equal(name, key)]
        items = found or (items if container.holder else [])
    return join_all(items)


def _is_literal_key(key: Value) -> bool:
    return type(key) is Const and isinstance(key.value, str) and "{}" not in key.value


def _may_equal(key: Value, literal: Value) -> bool:
    return not _is_literal_key(key) or name_in(key) == name_in(literal)


def insert(
    container: Container, key: Value | None, value: Value, node: ast.expr | None, frame: Frame
) -> None:
    change = frame.store(value)
    change.guarded |= key is not None and mentions_device(key)
    container.exact = False
    if len(container.items) < MAX_ITEMS:
        container.changes.append(change)
        container.items.append(value)
        container.nodes += [node] if node else []
        container.keys += [key] if key is not None and container.kind in ("dict", "record") else []


def extend(container: Container, other: Value, frame: Frame) -> None:
    if type(other) is not Container:
        insert(container, UNKNOWN, element_of(other, frame), None, frame)
        return
    items = list(items_of(other, frame))
    is_aligned = len(other.keys) == len(other.items) == len(items)
    keys = list(other.keys) if is_aligned else [join_all(other.keys)] * len(items)
    for index, (key, value) in enumerate(zip(keys, items, strict=True)):
        insert(container, key, value, other.nodes[index] if index < len(other.nodes) else None, frame)


def call_method(container: Container, name: str, arguments: Arguments, frame: Frame) -> Value:
    if container.holder:
        container.holder.methods.add(name)
    nodes = arguments.node.args if arguments.node else []
    if name in ("append", "add", "appendleft", "insert", "setdefault") and arguments.positional:
        key = arguments.positional[0] if name == "setdefault" else None
        insert(container, key, arguments.positional[-1], nodes[-1] if nodes else None, frame)
    elif name in ("extend", "update"):
        extend(container, arguments.get(0) if nodes else _mapping("dict", arguments, frame), frame)
    if name in ("get", "pop", "setdefault", "popleft"):
        return item(container, arguments.get(0), frame)
    if name in ("values", "copy"):
        kind = "iterator" if name == "values" else container.kind
        return Container(kind, list(items_of(container, frame)), list(container.keys))
    if name == "items":
        return Container("iterator", [pair(join_all(container.keys), join_all(items_of(container, frame)))])
    return Container("iterator", list(container.keys)) if name == "keys" else UNKNOWN


def concatenate(left: Value, right: Value, frame: Frame) -> Container:
    """`left + right` or `left * right`, where at least one is a container."""
    parts = [each for each in (left, right) if type(each) is Container]
    items = [value for part in parts for value in items_of(part, frame)]
    if any(type(each) in (Data, Layer) and each is not UNKNOWN for each in (left, right)):
        items.append(UNKNOWN)
    return Container(
        parts[0].kind, items[:MAX_ITEMS], [key for part in parts for key in part.keys][:MAX_ITEMS]
    )
