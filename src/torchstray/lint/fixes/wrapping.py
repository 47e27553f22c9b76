"""Wrapping what an attribute is assigned in one of torch's registered containers."""

import ast

from torchstray.lint.fixes.buffers import require_own_name
from torchstray.lint.fixes.rewrite import NoSureEditError, Rewrite, assignment_of, require
from torchstray.lint.flow.values import Container, Data, Value, is_none, is_text
from torchstray.lint.strays import StaticStray

_SHARED_METHODS = frozenset({"append", "extend", "update", "items", "keys", "values"})


def wrap_containers(stray: StaticStray, family: str, rewrite: Rewrite) -> list[Container]:
    """Wrap each list or dict that the attribute is given in `ModuleList`, `ParameterDict` and the like."""
    require_own_name(stray)
    slot, wrapped = stray.slot, []
    require(slot.methods <= _SHARED_METHODS | ({"insert"} if family == "Module" else set()))
    for store in {store.statement: store for store in slot.stores}.values():
        container = store.value
        if is_none(container):
            continue
        if type(container) is not Container or container.kind not in ("list", "tuple", "dict"):
            raise NoSureEditError
        require(all(map(_may_be_a_name, container.keys)))
        _, value = assignment_of(store, slot.name)
        # Whatever is added to the original afterwards would miss the wrapper.
        filled_later = any(change.statement.lineno > store.statement.lineno for change in container.changes)
        require(not (isinstance(value, ast.Name) and filled_later))
        holder = _holder_for(container, family, rewrite)
        if ast.unparse(value) in ("[]", "{}", "list()", "dict()"):
            rewrite.replace(value, f"{holder}()")
        else:
            rewrite.wrap(value, f"{holder}(", ")")
        wrapped.append(container)
    require(not _is_concatenated(stray))
    return wrapped


def wrap_item(
    outer: Container, item: Container, family: str, own_nodes: set[ast.AST], rewrite: Rewrite
) -> None:
    """Wrap a list or dict where it is put into another. Its node is then taken out of `own_nodes`."""
    require(item.kind in ("list", "tuple", "dict") and all(map(_may_be_a_name, item.keys)))
    require(len(outer.nodes) == len(outer.items))
    node = outer.nodes[outer.items.index(item)]
    require(node in own_nodes)
    own_nodes.remove(node)
    # What is added later reaches the wrapper only if the code has no other name for the original.
    is_display = isinstance(node, ast.Dict | ast.List) and family == "Parameter"
    require(is_display or all(change.statement.lineno < node.lineno for change in item.changes))
    rewrite.wrap(node, f"{_holder_for(item, family, rewrite)}(", ")")


def _holder_for(container: Container, family: str, rewrite: Rewrite) -> str:
    return rewrite.spell(f"torch.nn.{family}{'Dict' if container.kind == 'dict' else 'List'}")


def _may_be_a_name(key: Value) -> bool:
    """torch's dicts take only strings with no dot that are not attributes of a module already."""
    if type(key) is Data:
        return not key.tensor
    text = getattr(key, "value", None)
    taken = (
        "train",
        "eval",
        "type",
        "to",
        "forward",
        "keys",
        "values",
        "items",
        "update",
        "half",
        "float",
        "",
    )
    return is_text(key) and not (isinstance(text, str) and ("." in text or text in taken))


def _is_concatenated(stray: StaticStray) -> bool:
    """`[x] + self.layers` and `self.layers * 2` work only on a list."""
    return any(
        isinstance(node, ast.BinOp) and f"self.{stray.slot.name}" in map(ast.unparse, (node.left, node.right))
        for node in ast.walk(stray.class_node)
    )
