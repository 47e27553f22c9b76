"""Edits that put a tensor or a module on the right device from the start, on the line that is blamed."""

import ast
import re
from collections.abc import Iterator
from functools import partial

from torchstray.fixing.code import Statement, is_always
from torchstray.fixing.edits.candidate import SAFE, Candidate, append, candidate
from torchstray.fixing.edits.fault import Fault
from torchstray.fixing.edits.names import read_in, targets_of
from torchstray.fixing.edits.scope import device_code
from torchstray.fixing.facts import Facts, ValueKind
from torchstray.lint.fixes.rewrite import Rewrite, require
from torchstray.lint.flow.torch_names import VIEWS
from torchstray.lint.safety.torch_api import MAY_GIVE_THE_SAME_TENSOR
from torchstray.lint.safety.verdict import Safe, Unsafe
from torchstray.rules.names import UPLOADS

_MOVABLE = (ValueKind.TENSOR, ValueKind.MODULE, ValueKind.MOVABLE)
_MAY_SHARE_MEMORY = VIEWS | MAY_GIVE_THE_SAME_TENSOR | {"from_numpy"}
_MOST_PLACES = 20
_DEVICE_KEYWORDS = ("device", "map_location")


def keep_result_of_move(fault: Fault) -> Iterator[Candidate]:
    """`x.to(device)` becomes `x = x.to(device)`."""

    def edit(statement: Statement, rewrite: Rewrite) -> None:
        match statement.node:
            case ast.Expr(ast.Call(ast.Attribute(moved, method)) as call) if method in UPLOADS:
                while isinstance(moved, ast.Call) and isinstance(moved.func, ast.Attribute):
                    require(not moved.args and not moved.keywords and moved.func.attr == "detach")
                    moved = moved.func.value
                require(isinstance(moved, ast.Name | ast.Attribute | ast.Subscript))
                require(statement.is_always(moved, ValueKind.TENSOR))
                require(not any(fact.is_trainable for fact in statement.facts(moved)))
                start = rewrite.source.start(call)
                rewrite.splice(start, start, f"{statement.text(moved)} = ")

    if statement := fault.blamed:
        yield from candidate(statement, partial(edit, statement))


def make_on_device(fault: Fault, statements: list[Statement]) -> Iterator[Candidate]:
    """`torch.zeros(n)` gets `device=`, and a call that names the wrong device gets the right one."""

    def edit(rewrite: Rewrite) -> None:
        for statement in statements:
            device = device_code(statement, fault.device)
            calls = [node for node in statement.expressions if isinstance(node, ast.Call)]
            for call in calls if device else ():
                if fault.is_misplaced(statement.facts(call)) and not _is_moved_later(statement, call, fault):
                    _give_device(rewrite, statement, call, str(device))

    if statements:
        yield from candidate(statements[0], edit)


def _is_moved_later(statement: Statement, call: ast.Call, fault: Fault) -> bool:
    """As in `torch.zeros(n).to(device)`, where nothing is wrong."""
    return any(
        isinstance(node, ast.Call)
        and getattr(node.func, "attr", None) in UPLOADS
        and call in ast.walk(node.func)
        for node in statement.expressions
        if statement.devices(node) - {"cpu"}
    )


def _give_device(rewrite: Rewrite, statement: Statement, call: ast.Call, device: str) -> None:
    named = [each.value for each in call.keywords if each.arg in _DEVICE_KEYWORDS]
    method = getattr(call.func, "attr", None)
    if method == "to":
        named += [each for each in call.args[:1] if _is_device(statement, each)]
    if named:
        require(not statement.is_always(call, ValueKind.MODULE) or "cpu" in statement.devices(call))
        rewrite.replace(named[0], device)
    elif method == "cuda":
        rewrite.splice(rewrite.source.end(call.func) - len(method), rewrite.source.end(call), f"to({device})")
    elif statement.is_always(call.func, ValueKind.FACTORY):
        # A generator draws only on its own device, and `**options` may already name one.
        require(all(each.arg not in (None, "generator", "pin_memory", "out") for each in call.keywords))
        rewrite.add_argument(call, f"device={device}")


def _is_device(statement: Statement, node: ast.expr) -> bool:
    is_name = isinstance(node, ast.Constant) and isinstance(node.value, str | int)
    return is_name or statement.is_always(node, ValueKind.DEVICE)


def move_value(fault: Fault, statement: Statement) -> Iterator[Candidate]:
    """`tally = Tally(3)` becomes `tally = Tally(3).to(device)`."""
    if (device := device_code(statement, fault.device)) is None:
        return
    values = [
        part for value in _stored_values(statement.node) for part in _movable_parts(fault, statement, value)
    ]

    def edit(rewrite: Rewrite) -> None:
        for value in values:
            append(rewrite, value, f"to({device})")

    is_new = all(
        _is_new(statement, value) or statement.is_always(value, ValueKind.MODULE) for value in values
    )
    yield from candidate(
        statement, edit, SAFE if is_new else _safety_of_copy(statement, _stored_as(statement))
    )


def _stored_values(node: ast.stmt) -> list[ast.expr]:
    match node:
        case (
            ast.Assign(value=value)
            | ast.AnnAssign(value=ast.expr() as value)
            | ast.Return(ast.expr() as value)
        ):
            return [value]
        case ast.Expr(ast.Call(ast.Attribute(attr="append" | "register_buffer" | "add_module"), args)):
            return args[-1:]
    return []


def _movable_parts(fault: Fault, statement: Statement, node: ast.expr) -> Iterator[ast.expr]:
    """The largest parts that are misplaced and have a `to`."""
    facts = statement.facts(node)
    if fault.is_misplaced(facts) and is_always(facts, *_MOVABLE) and not _is_trainable_tensor(facts):
        yield node
    elif not is_always(facts, *_MOVABLE) or _is_trainable_tensor(facts):
        # A move would make a leaf an ordinary result, so what `nn.Parameter` is given moves instead.
        match node:
            case ast.Tuple(parts) | ast.List(parts) | ast.Dict(values=parts):
                pass
            case ast.ListComp(part) | ast.DictComp(value=part) | ast.GeneratorExp(part):
                parts = [part]
            case ast.Call(args=args, keywords=keywords):
                parts = [*args, *(each.value for each in keywords)]
            case _:
                parts = []
        for part in parts:
            yield from _movable_parts(fault, statement, part)


def _is_trainable_tensor(facts: Facts) -> bool:
    return any(fact.kind is ValueKind.TENSOR and fact.is_trainable for fact in facts)


def _is_new(statement: Statement, node: ast.expr) -> bool:
    """Whether nothing else can hold its memory. A function that is not torch's may give what it has kept."""
    match node:
        case ast.Call(ast.Attribute(tensor, method)) if statement.is_always(tensor, ValueKind.TENSOR):
            may_share = method in _MAY_SHARE_MEMORY or method.endswith("_")
            return not may_share or _is_new(statement, tensor)
        case ast.Call(function):
            package, _, name = ast.unparse(function).rpartition(".")
            is_torch = package in ("torch", "F") or statement.is_always(function, ValueKind.FACTORY)
            return is_torch and name not in _MAY_SHARE_MEMORY
    return isinstance(node, ast.BinOp)


def _stored_as(statement: Statement) -> list[str]:
    return [statement.text(each) for each in getattr(statement.node, "targets", [])]


def places_to_move(statement: Statement) -> list[Statement]:
    """Where a move of what the statement binds can go: no later than the first statement that reads it."""
    names, following = set(targets_of(statement.node)), statement.following[:_MOST_PLACES]
    reader = next((i for i, each in enumerate(following) if names & read_in(each.node)), len(following))
    return following[: reader + 1] if names else []


def move_variables(fault: Fault, statement: Statement) -> Iterator[Candidate]:
    """`for x, y in loader:` is followed by `x, y = x.to(device), y.to(device)`."""
    following = next((each for each in places_to_move(statement) if device_code(each, fault.device)), None)
    if following is None:
        return
    device = device_code(following, fault.device)
    variables = following.variables
    names = [name for name in targets_of(statement.node) if fault.is_misplaced(variables.get(name, Facts()))]
    said = set(re.findall(r"\w+", f"{fault.finding.path} {fault.finding.message} {fault.finding.help}"))
    said |= {ast.unparse(node) for node in fault.sources.get(statement, ())}

    def edit(chosen: tuple[str, ...], rewrite: Rewrite) -> None:
        moves = [moved_code(rewrite, name, variables[name], f"to({device})") for name in chosen]
        insert_ahead_of(rewrite, following, f"{', '.join(chosen)} = {', '.join(moves)}")

    for chosen in dict.fromkeys([tuple(name for name in names if name in said), tuple(names)]):
        safety = _safety_of_copy(statement, list(chosen))
        # What a loop or a caller hands over is held elsewhere too, and would miss the write.
        if chosen and (isinstance(safety, Safe) or isinstance(statement.node, ast.Assign)):
            yield from candidate(statement, partial(edit, chosen), safety)


def moved_code(rewrite: Rewrite, code: str, facts: Facts, call: str) -> str:
    """Code for `code` with the method `call` applied to it, or to each tensor in it."""
    if is_always(facts, *_MOVABLE):
        require(not _is_trainable_tensor(facts))
        return f"{code}.{call}"
    item = "value" if is_always(facts, ValueKind.DICT) else "item"
    item = f"inner_{item}" if item == code else item
    items = Facts(each for fact in facts for each in fact.items)
    holders = Facts(each for each in items if each.devices and each.kind is not ValueKind.DEVICE)
    moved = moved_code(rewrite, item, holders, call) if holders else ""
    if holders != items:
        require(is_always(holders, ValueKind.TENSOR))
        moved += f" if {rewrite.spell('torch.is_tensor')}({item}) else {item}"
    if is_always(facts, ValueKind.DICT):
        return f"{{key: {moved} for key, {item} in {code}.items()}}"
    if is_always(facts, ValueKind.LIST):
        return f"[{moved} for {item} in {code}]"
    require(is_always(facts, ValueKind.TUPLE))
    return f"tuple({moved} for {item} in {code})"


def insert_ahead_of(rewrite: Rewrite, statement: Statement, line: str) -> None:
    """Above the comments that belong to the statement, at the end of the code before it."""
    source, indent = rewrite.source, rewrite.indent_of(statement.node)
    above = min(each.lineno for each in (statement.node, *getattr(statement.node, "decorator_list", ()))) - 1
    while above > 1 and source.lines(above, above).strip()[:1] in ("", "#"):
        above -= 1
    rewrite.splice(source.line_end(above), source.line_end(above), f"\n{indent}{line}")


def _safety_of_copy(statement: Statement, targets: list[str]) -> Safe | Unsafe:
    """On the CPU a move gives the same tensor. On a device it gives a copy, which a write would show."""
    for node in ast.walk(statement.owner or statement.function or statement.parents[0]):
        if (written := written_in_place(node)) is not None and ast.unparse(written) in targets:
            return Unsafe(f"`{ast.unparse(written)}` becomes a copy, and is written to in place")
    return SAFE


def written_in_place(node: ast.AST) -> ast.expr | None:
    """What `node` writes into: `x` in `x += 1`, `x[0] = 1` and `x.add_(1)`."""
    match node:
        case ast.AugAssign(target=target) | ast.Subscript(value=target, ctx=ast.Store()):
            return target
        case ast.Call(ast.Attribute(target, method)) if method.endswith("_") and not method.endswith("__"):
            return None if method == "requires_grad_" else target
    return None
