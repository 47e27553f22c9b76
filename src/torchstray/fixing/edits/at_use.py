"""Edits of the call that the device refuses: they move, cast or copy one of its operands."""

import ast
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from torchstray.fixing.code import Statement, is_always
from torchstray.fixing.edits.at_origin import moved_code, written_in_place
from torchstray.fixing.edits.candidate import Candidate, append, candidate
from torchstray.fixing.edits.fault import Fault
from torchstray.fixing.edits.scope import device_code, dtype_code
from torchstray.fixing.facts import ValueKind
from torchstray.lint.fixes.rewrite import NoSureEditError, Rewrite, require
from torchstray.lint.safety.verdict import Unsafe
from torchstray.rules.names import TENSOR_MOVES

_CONTAINERS = (ValueKind.LIST, ValueKind.TUPLE, ValueKind.DICT)
_WRITES_TO_ITS_ARGUMENTS = ("batch_norm", "instance_norm", "all_reduce", "broadcast", "reduce", "all_gather")
_TAKE_ANY_DEVICE = frozenset(
    {*TENSOR_MOVES, "item", "tolist", "size", "dim", "numel", "copy_", "append", "extend", "backward"}
    | {"len", "print", "float", "int", "zip", "isinstance"}
)
_MOST_GUESSES = 3
"""At which argument a call wants on the CPU."""


def move_operands(fault: Fault) -> Iterator[Candidate]:
    """`grad * keep` becomes `grad * keep.to(grad.device)`, here and wherever else `keep` meets the device."""
    use = fault.use
    if use is None:
        return
    others = [each for each in fault.mentions if each.node is not use.node]

    def edit(only_named: bool, rewrite: Rewrite) -> None:
        for statement in (use, *others):
            is_wanted = partial(_mentions, fault) if only_named or statement is not use else None
            for operation in _operations(statement):
                with suppress(NoSureEditError):
                    _move_in(rewrite, fault, statement, operation, is_wanted)

    for only_named in (True, False):
        yield from candidate(use, partial(edit, only_named))


def _mentions(fault: Fault, node: ast.expr) -> bool:
    return any(map(fault.names, ast.walk(node)))


def _move_in(
    rewrite: Rewrite,
    fault: Fault,
    statement: Statement,
    operation: ast.AST,
    is_wanted: Callable[[ast.expr], bool] | None,
) -> None:
    operands = _operands(operation)
    placed = [each for each in operands if fault.is_placed(statement.facts(each))]
    peers = [each for each in placed if not fault.is_misplaced(statement.facts(each))]
    writes_to_device = isinstance(operation, ast.AugAssign) and not fault.is_misplaced(
        statement.variables.get(ast.unparse(operation.target), frozenset())
    )
    if not (peers or writes_to_device) or _takes_any_device(operation):
        return
    for operand in operands:
        facts = statement.facts(operand)
        if not fault.is_misplaced(facts) or (is_wanted and not is_wanted(operand)):
            continue
        if isinstance(operation, ast.Subscript):
            if operand is operation.value:  # The table stays where it is, and only what is picked moves.
                for index in peers:
                    _convert(rewrite, statement, index, "cpu()")
        elif is_always(facts, ValueKind.MODULE) and _is_made_here(operand):
            append(rewrite, operand, f"to({_device_beside(statement, peers, fault)})")
        elif is_always(facts, ValueKind.TENSOR, *_CONTAINERS) and not _is_written(operation, operand):
            _convert(rewrite, statement, operand, f"to({_device_beside(statement, peers, fault)})")


def _is_made_here(node: ast.expr) -> bool:
    """A layer moves in place, so only one that nothing else holds may move where it is used."""
    return isinstance(node, ast.Call)


def _takes_any_device(operation: ast.AST) -> bool:
    function = getattr(operation, "func", None)
    return getattr(function, "attr", getattr(function, "id", None)) in _TAKE_ANY_DEVICE


def _device_beside(statement: Statement, peers: list[ast.expr], fault: Fault) -> str:
    for peer in peers:
        is_plain = all(isinstance(node, ast.Name | ast.Attribute | ast.Load) for node in ast.walk(peer))
        if is_plain and statement.is_always(peer, ValueKind.TENSOR):
            return f"{statement.text(peer)}.device"
    device = device_code(statement, fault.device)
    require(device)
    return str(device)


def _is_written(operation: ast.AST, operand: ast.expr) -> bool:
    """A write to a moved copy would be lost."""
    if not isinstance(operation, ast.Call):
        return False
    is_output = any(each.arg == "out" and each.value is operand for each in operation.keywords)
    name = getattr(operation.func, "attr", getattr(operation.func, "id", ""))
    return is_output or name in _WRITES_TO_ITS_ARGUMENTS or written_in_place(operation) is operand


def copy_to_host(fault: Fault) -> Iterator[Candidate]:
    """`x.numpy()` becomes `x.cpu().numpy()`, and likewise for an argument that must be on the CPU."""
    use = fault.use
    if use is None:
        return

    def on_device(nodes: list[ast.expr]) -> list[ast.expr]:
        kinds = (ValueKind.TENSOR, *_CONTAINERS)
        return [each for each in nodes if use.is_always(each, *kinds) and use.devices(each) - {"cpu"}]

    def edit(nodes: list[ast.expr], rewrite: Rewrite) -> None:
        for node in nodes:
            _convert(rewrite, use, node, "cpu()")

    # An operation whose result is no tensor on the device is where the data leaves for NumPy or the like.
    leaving, others = [], []
    for operation in _operations(use):
        operands = [each for each in on_device(_operands(operation)) if not _is_written(operation, each)]
        if isinstance(operation, ast.expr) and not use.devices(operation) - {"cpu"}:
            leaving += operands if not _takes_any_device(operation) else []
        else:
            others += sorted(operands, key=lambda each: any(fact.dtype for fact in use.facts(each)))
    receivers = [
        each.value for each in use.expressions if isinstance(each, ast.Attribute) and each.attr == "numpy"
    ]
    yield from candidate(use, partial(edit, on_device(receivers)))
    yield from candidate(use, partial(edit, leaving))
    for operand in [*(leaving if len(leaving) > 1 else []), *others][:_MOST_GUESSES]:
        yield from candidate(use, partial(edit, [operand]))


def update_on_host(fault: Fault) -> Iterator[Candidate]:
    """`total += x` becomes `total += x.cpu()`, for a total that has to stay where it is."""

    def edit(use: Statement, rewrite: Rewrite) -> None:
        for operation in _operations(use):
            if (target := written_in_place(operation)) is not None:
                facts = use.facts(target) or use.variables.get(ast.unparse(target), frozenset())
                for operand in _operands(operation) if not fault.is_placed(facts) else ():
                    if use.is_always(operand, ValueKind.TENSOR) and fault.is_placed(use.facts(operand)):
                        append(rewrite, operand, "cpu()")

    if fault.use:
        yield from candidate(fault.use, partial(edit, fault.use))


def draw_beside_generator(fault: Fault) -> Iterator[Candidate]:
    """A generator draws only on its own device, so the numbers are drawn there, and then moved."""

    def edit(use: Statement, rewrite: Rewrite) -> None:
        for call in (node for node in use.expressions if isinstance(node, ast.Call)):
            given = {each.arg: each.value for each in call.keywords}
            if isinstance(given.get("generator"), ast.Name | ast.Attribute) and "device" in given:
                rewrite.replace(given["device"], f"{use.text(given['generator'])}.device")
                append(rewrite, call, f"to({use.text(given['device'])})")

    if fault.use:
        yield from candidate(fault.use, partial(edit, fault.use))


def make_contiguous(fault: Fault) -> Iterator[Candidate]:
    """`state[:, :n]` becomes `state[:, :n].contiguous()`. The last argument is the likeliest to need it."""
    use = fault.use
    if use is None:
        return

    def edit(nodes: list[ast.expr], rewrite: Rewrite) -> None:
        for node in nodes:
            append(rewrite, node, "contiguous()")

    for call in (node for node in use.expressions if isinstance(node, ast.Call)):
        arguments = [*call.args, *(each.value for each in call.keywords)]
        for start in dict.fromkeys([max(len(arguments) - 1, 0), 0]):
            parts = [part for argument in arguments[start:] for part in _items(argument)]
            strided = [part for part in parts if any(not fact.is_contiguous for fact in use.facts(part))]
            yield from candidate(use, partial(edit, strided))


def cast_value(fault: Fault) -> Iterator[Candidate]:
    """A tensor that has kept the old dtype gets the model's, where it is made or else where it is used."""
    use, blamed = fault.use, fault.blamed
    dtypes = [fact.dtype for node in use.expressions for fact in use.facts(node) if fact.dtype] if use else []
    models = (
        [f.dtype for n in use.expressions for f in use.facts(n) if f.kind is ValueKind.MODULE] if use else []
    )
    wanted = next(filter(None, [*models, *(each for each in dtypes if each != "torch.float32")]), None)
    if use is None or wanted is None:
        return

    def edit(statement: Statement, nodes: list[ast.expr], rewrite: Rewrite) -> None:
        dtype = dtype_code(statement, wanted)
        require(dtype)
        for node in nodes:
            if statement.is_always(node, ValueKind.TENSOR) and any(
                fact.dtype not in (None, wanted) for fact in statement.facts(node)
            ):
                _cast(rewrite, statement, node, str(dtype))

    rounds = Unsafe(f"it casts a tensor to the model's dtype, which is {wanted} here")
    if blamed and isinstance(blamed.node, ast.Assign | ast.Return) and blamed.node.value:
        yield from candidate(blamed, partial(edit, blamed, [blamed.node.value]), rounds)
    named = [node for node in use.expressions if fault.names(node)]
    yield from candidate(use, partial(edit, use, named), rounds)
    calls = [node for node in use.expressions if isinstance(node, ast.Call)]
    given = [each for call in calls if use.is_always(call.func, ValueKind.MODULE) for each in call.args]
    yield from candidate(use, partial(edit, use, given[:1]), rounds)


def _cast(rewrite: Rewrite, statement: Statement, node: ast.expr, dtype: str) -> None:
    match node:
        case ast.Call(ast.Attribute(attr="to"), [device], []) if statement.is_always(
            device, ValueKind.DEVICE
        ):
            rewrite.add_argument(node, dtype)
        case _:
            append(rewrite, node, f"to({dtype})")


def _convert(rewrite: Rewrite, statement: Statement, node: ast.expr, call: str) -> None:
    facts = statement.facts(node)
    if is_always(facts, ValueKind.TENSOR):
        append(rewrite, node, call)
    else:
        require(isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call))
        rewrite.replace(node, moved_code(rewrite, statement.text(node), facts, call))


def _operations(statement: Statement) -> list[ast.AST]:
    kinds = (ast.BinOp, ast.Compare, ast.Call, ast.Subscript)
    own: list[ast.AST] = [statement.node] if isinstance(statement.node, ast.AugAssign) else []
    return own + [node for node in statement.expressions if isinstance(node, kinds)]


def _operands(operation: ast.AST) -> list[ast.expr]:
    """A layer that is called is among them, since its weights are."""
    match operation:
        case ast.BinOp(left, _, right):
            operands = [left, right]
        case ast.Compare(left, _, others):
            operands = [left, *others]
        case ast.AugAssign(value=value):
            operands = [value]
        case ast.Subscript(value, index):
            operands = [value, index]
        case ast.Call(function, args, keywords):
            receiver = [function.value] if isinstance(function, ast.Attribute) else []
            operands = [function, *receiver, *args, *(each.value for each in keywords)]
        case _:
            operands = []
    return [item for operand in operands for item in _items(operand)]


def _items(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Tuple | ast.List):
        return [item for element in node.elts for item in _items(element)]
    return [node.value if isinstance(node, ast.Starred) else node]
