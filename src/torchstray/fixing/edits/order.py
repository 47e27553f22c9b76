"""Edits for a move that comes too late: after an optimizer, a copy or a tie was made from the model."""

import ast
from collections.abc import Iterator
from functools import partial

from torchstray.fixing.code import Statement, is_always
from torchstray.fixing.edits.candidate import SAFE, Candidate, append, candidate
from torchstray.fixing.edits.fault import Fault
from torchstray.fixing.edits.names import bound_in, read_in, sets
from torchstray.fixing.edits.scope import device_code
from torchstray.fixing.facts import ValueKind
from torchstray.lint.fixes.rewrite import Rewrite, require
from torchstray.lint.safety.verdict import Safe, Unsafe
from torchstray.rules import Rule
from torchstray.rules.names import UPLOADS

_TRAINS_NOW = Unsafe("what the move had cut off is now trained")
_SILENT = (Rule.STALE_OPTIMIZER, Rule.SPLIT_TIE, Rule.STALE_ALIAS, Rule.DEMOTED_PARAMETER, Rule.MOVED_LEAF)


def late_moves(fault: Fault) -> Iterator[tuple[Statement, ast.stmt]]:
    """Each move that the finding bears on, with the first earlier statement that takes from what it moves."""
    files = {each.file: None for each in (fault.blamed, fault.use) if each}
    files |= dict.fromkeys(filter(None, map(fault.code.file, fault.code.scripts)))
    for move in (each for file in files for each in fault.code.statements(file)):
        if (moved := _moved_by(move.node)) is None:
            continue
        earlier = move.block[: move.block.index(move.node)]
        made = max((i for i, each in enumerate(earlier) if sets(each, moved)), default=-1)
        takers = [each for each in earlier[made + 1 :] if _takes_from(each, moved)]
        guilty = [each for each in takers if _is_blamed(fault, each)]
        span = [*earlier[max(made, 0) :], move.node]
        if not guilty and fault.blamed and fault.blamed.node in span:
            guilty = takers or earlier[made + 1 :]
        if guilty:
            yield move, guilty[0]


def _moved_by(node: ast.stmt) -> str | None:
    """`net` in `net.to(device)` and in `net = net.cuda().eval()`."""
    value = node.value if isinstance(node, ast.Expr | ast.Assign) else None
    methods = set()
    while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        methods.add(value.func.attr)
        value = value.func.value
    if methods.isdisjoint(UPLOADS) or not isinstance(value, ast.Name | ast.Attribute):
        return None
    moved = ast.unparse(value)
    return moved if isinstance(node, ast.Expr) or sets(node, moved) else None


def _takes_from(node: ast.stmt, code: str) -> bool:
    parts = (each for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute))
    return isinstance(node, ast.Assign | ast.AnnAssign | ast.Expr) and code in map(ast.unparse, parts)


def _is_blamed(fault: Fault, node: ast.stmt) -> bool:
    """Whether it is the blamed line, or builds the class, or calls the function, that has that line."""
    blamed = fault.blamed
    if blamed is None:
        return False
    around = {each.name for each in (blamed.owner, blamed.function) if each}
    called = {getattr(each, "attr", getattr(each, "id", None)) for each in ast.walk(node)}
    return node is blamed.node or not around.isdisjoint(called)


def move_earlier(fault: Fault) -> Iterator[Candidate]:
    """`net.to(device)` goes above `Lookahead(net.parameters())`, or else that line goes below the move."""
    safety: Safe | Unsafe = (
        _TRAINS_NOW if fault.finding.rule in _SILENT and not fault.finding.raises else SAFE
    )
    for move, taker in late_moves(fault):
        call = getattr(move.node, "value", None)
        if call is not None and move.is_always(call, ValueKind.MODULE):
            yield from candidate(move, partial(_hoist, move, taker), safety)
            yield from candidate(move, partial(_sink, move, taker), _safety_of_sinking(move, taker, safety))
        elif call is not None and move.is_always(call, ValueKind.TENSOR):
            yield from candidate(move, partial(_make_leaf_in_place, fault, move), _TRAINS_NOW)


def _between(move: Statement, taker: ast.stmt) -> list[ast.stmt]:
    return move.block[move.block.index(taker) : move.block.index(move.node)]


def _safety_of_sinking(move: Statement, taker: ast.stmt, safety: Safe | Unsafe) -> Safe | Unsafe:
    """Lines that only choose the device can be passed. Any other call may draw random numbers."""
    calls = (
        node for each in _between(move, taker)[1:] for node in ast.walk(each) if isinstance(node, ast.Call)
    )
    is_harmless = all(ast.unparse(call.func).endswith(("device", "is_available")) for call in calls)
    return safety if is_harmless else Unsafe("it changes the order of the program's calls")


def _hoist(move: Statement, taker: ast.stmt, rewrite: Rewrite) -> None:
    passed = _between(move, taker)
    require(read_in(move.node).isdisjoint(name for each in passed for name in bound_in(each)))
    require("\n" not in move.text(move.node))
    rewrite.insert_before(taker, move.text(move.node))
    rewrite.remove(move.node)


def _sink(move: Statement, taker: ast.stmt, rewrite: Rewrite) -> None:
    passed = _between(move, taker)[1:]
    require(set(bound_in(taker)).isdisjoint(name for each in passed for name in read_in(each)))
    require(read_in(taker).isdisjoint(name for each in passed for name in bound_in(each)))
    rewrite.insert_after(move.node, move.text(taker))
    rewrite.remove(taker)


def _make_leaf_in_place(fault: Fault, move: Statement, rewrite: Rewrite) -> None:
    """A tensor that an optimizer has cannot move. It is made on the device, and the move does nothing."""
    moved = _moved_by(move.node)
    earlier = move.block[: move.block.index(move.node)]
    made = next((each for each in reversed(earlier) if moved and sets(each, moved)), None)
    value = getattr(made, "value", None)
    if made is not None and isinstance(value, ast.Call):
        _make_on(rewrite, value, device_code(move.sibling(made), fault.device))
        rewrite.remove(move.node)


def reload_optimizer(fault: Fault) -> Iterator[Candidate]:
    """Loading an optimizer's own state into it, after the move, puts that state beside the parameters."""
    move = fault.blamed
    if move is None or fault.finding.rule is not Rule.STALE_OPTIMIZER or not fault.finding.raises:
        return
    for code, facts in move.variables.items():
        if is_always(facts, ValueKind.OPTIMIZER):
            line = f"{code}.load_state_dict({code}.state_dict())"
            yield from candidate(move, partial(_insert_after, move, line))


def move_back(fault: Fault) -> Iterator[Candidate]:
    """After `net.cpu()`, the model returns to the device: at once, or else at the end of that block."""
    blamed = fault.blamed
    if blamed is None or (device := device_code(blamed, fault.device)) is None:
        return
    for node in blamed.expressions:
        match node:
            case ast.Call(ast.Attribute(ast.Name() | ast.Attribute() as model, "cpu" | "to")) if (
                blamed.is_always(node, ValueKind.MODULE)
                and blamed.devices(node) == {"cpu"}
                and f"({blamed.text(model)}." not in device
            ):
                for place in (blamed, blamed.sibling(blamed.block[-1])):
                    line = f"{blamed.text(model)}.to({device})"
                    yield from candidate(place, partial(_insert_after, place, line))


def _insert_after(statement: Statement, line: str, rewrite: Rewrite) -> None:
    rewrite.insert_after(statement.node, line)


def keep_leaf(fault: Fault) -> Iterator[Candidate]:
    """`torch.randn(3, requires_grad=True).to(device)` is no leaf, so it is made on the device instead."""

    def edit(statement: Statement, rewrite: Rewrite) -> None:
        for node in statement.expressions:
            match node:
                case ast.Call(ast.Attribute(ast.Call() as leaf, "to" | "cuda"), [] | [_] as args, []) if any(
                    fact.is_trainable and fact.kind is ValueKind.TENSOR for fact in statement.facts(leaf)
                ):
                    _make_on(rewrite, leaf, statement.text(args[0]) if args else '"cuda"')
                    rewrite.splice(rewrite.source.end(leaf), rewrite.source.end(node), "")

    if statement := fault.blamed:
        yield from candidate(statement, partial(edit, statement), _TRAINS_NOW)


def _make_on(rewrite: Rewrite, leaf: ast.Call, device: str | None) -> None:
    require(device)
    if any(each.arg == "requires_grad" for each in leaf.keywords) and not _wraps_data(leaf):
        require(all(each.arg != "device" for each in leaf.keywords))
        rewrite.add_argument(leaf, f"device={device}")
        return
    is_method = isinstance(leaf.func, ast.Attribute) and leaf.func.attr == "requires_grad_"
    require(is_method or (_wraps_data(leaf) and leaf.args))
    append(rewrite, getattr(leaf.func, "value", leaf) if is_method else leaf.args[0], f"to({device})")


def _wraps_data(call: ast.Call) -> bool:
    return ast.unparse(call.func).endswith(("Parameter", "Variable"))
