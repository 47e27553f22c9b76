"""The `help` of the faults that are not in an attribute. `stray_remedies` has the others."""

import ast
import copy
import json
import re
from collections.abc import Mapping, Sequence

_MOST_QUOTED = 200
_NEEDS_IMPORT = re.compile(r"(?<![\w.])(copy|torchstray)\.(?=\w+\()")
_TAKES_NO_DEVICE = re.compile(r"[A-Z]|from|type$|r?sample")

REPAIR = "torchstray.repair(model)  # before the move"
REBUILD_OPTIMIZER = "optimizer = Optimizer(model.parameters(), ...)  # build it after the model's last change"
RELOAD_OPTIMIZER = (
    "optimizer.load_state_dict(optimizer.state_dict())  # after the move: it follows the parameters"
)


def move_at_use(name: str, device: str, *, is_tensor: bool) -> str:
    """For a global, a default argument or anything else that no module holds."""
    moved = f"{name}.to({device})" if is_tensor else f"torchstray.move({name}, {device})"
    return f"{moved}  # where it is used, or register it in a module"


def each_moved(name: str, kind: type, device: str) -> str:
    """A copy of a dict, a list or a tuple, with its tensors on the device."""
    if issubclass(kind, dict):
        return f"{{key: value.to({device}) for key, value in {name}.items()}}"
    items = f"each.to({device}) for each in {name}"
    return f"tuple({items})" if kind is tuple else f"[{items}]"


def register_layer(variable: str) -> str:
    return f"self.{variable.lower()} = {variable}  # in __init__"


def key_by_device(function: str) -> str:
    return f"def {function}(..., device):  # without the cache, or with the device among its arguments"


def device_property(name: str) -> str:
    return f"@property\ndef {name}(self):\n    return next(self.parameters()).device"


def call_super(method: str) -> str:
    return f"def {method}(self, *args, **kwargs):\n    super().{method}(*args, **kwargs)\n    ..."


def compute_again(target: str) -> str:
    return f"{target} = ...  # compute it again, once the model has left meta"


def tie_again(follower: str, source: str) -> str:
    return f"{follower} = {source}  # after the move, and before the optimizer is built"


def take_after_move(alias: str) -> str:
    """For an alias that is kept outside its model. `alias` is the code that takes it."""
    return f"{alias}  # take it after the move"


def view_at_use(follower: str, source: str) -> str:
    """For a tie to a part of a tensor, which no assignment can keep."""
    return f"{source}  # slice or transpose this at each use, and drop `{follower}`"


def build_in_constructor(code: ast.AST | None) -> str:
    """For the layer that `code` builds during a call."""
    calls = (node for node in (ast.walk(code) if code else ()) if isinstance(node, ast.Call))
    layer = next((ast.unparse(call) for call in calls if called_name(call)[:1].isupper()), "...")
    return f"self.layer = {layer}  # in __init__; then call self.layer(...) here"


def with_device(call: ast.Call, device: str) -> str:
    """A call that makes a tensor, told where to make it."""
    name = called_name(call)
    is_drawn_by_generator = any(each.arg == "generator" for each in call.keywords)
    if _TAKES_NO_DEVICE.match(name) or is_drawn_by_generator:
        return f"{quoted(call)}.to({device})"
    return with_keyword(call, "device", device)


def with_keyword(call: ast.Call, name: str, value: str) -> str:
    """The call, with this keyword argument added or replaced."""
    keywords = [*(each for each in call.keywords if each.arg != name), ast.keyword(name, ast.Name(value))]
    return quoted(ast.Call(call.func, call.args, keywords), f"{ast.unparse(call.func)}(..., {name}={value})")


def keep_result(name: str, call: ast.Call, scopes: Sequence[ast.AST], *, is_parameter: bool) -> str:
    """For a move of `name` that is thrown away. `scopes` are the statements around it, innermost last."""
    move = ast.unparse(call)
    for scope in reversed(scopes):
        if isinstance(scope, ast.For) and ast.unparse(scope.target) == name:
            items = ast.unparse(scope.iter)
            if isinstance(scope.iter, ast.Name):
                return f"{items} = [{move} for {name} in {items}]  # instead of the loop"
            if items.endswith(".parameters()"):
                return (
                    f"{items.removesuffix('.parameters()')}{move.removeprefix(name)}  # instead of the loop"
                )
    match scopes[-1]:
        case ast.Assign():
            return f"{name} = {move}  # and then return it, or store it where `{name}` came from"
        case ast.Expr(ast.ListComp(generators=[loop]) as moved):
            return f"{ast.unparse(loop.iter)} = {ast.unparse(moved)}"
        case ast.Expr(ast.Tuple(parts) as moved):
            names = (ast.unparse(part).rpartition("(")[0].rpartition(".")[0] for part in parts)
            return f"{', '.join(names)} = {ast.unparse(moved)}"
    return f"{name}{'.data' * is_parameter} = {move}"


def edited(statement: ast.stmt, node: ast.AST, code: str) -> str:
    """The statement with `code` in place of one of its expressions. Of a compound one, the first line."""
    return all_edited(statement, {node: code})


def all_edited(statement: ast.stmt, edits: Mapping[ast.AST, str]) -> str:
    """The same for several of its expressions."""
    changed = copy.deepcopy(statement, {id(node): ast.Name(code) for node, code in edits.items()})
    if hasattr(changed, "body"):
        return ast.unparse(changed).partition("\n")[0]
    return quoted(changed, ", ".join(edits.values()))


def then(node: ast.expr, method_call: str) -> str:
    """`(a + b).cpu()`, for `a + b` and `cpu()`."""
    return ast.unparse(ast.Attribute(node, method_call))


def with_imports(remedy: str, file: ast.Module | None) -> str:
    """The remedy, after the imports that it needs and the file lacks."""
    imports = (node for node in getattr(file, "body", ()) if isinstance(node, ast.Import))
    known = {alias.asname or alias.name for node in imports for alias in node.names}
    needed = dict.fromkeys(_NEEDS_IMPORT.findall(remedy.partition("  # ")[0]))
    return "".join(f"import {name}\n" for name in needed if file and name not in known) + remedy


def quoted(node: ast.AST | None, otherwise: str = "...") -> str:
    """An expression on one line. A very long one is left for the reader to keep."""
    text = ast.unparse(node) if node else otherwise
    return text if len(text) <= _MOST_QUOTED else otherwise


def string_literal(text: str) -> str:
    """`text` in double quotes, on one line."""
    return json.dumps(text, ensure_ascii=False)


def called_name(call: ast.Call) -> str:
    """`Linear`, for `nn.Linear(4, 4)`."""
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))
