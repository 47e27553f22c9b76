"""What a module's own methods do with its attributes. Bytecode is read, since there may be no source."""

import dis
import inspect
import itertools
import types
from collections.abc import Iterator

from torch import nn

from torchstray.compat.registration import CHILD_TABLE
from torchstray.rules import overrides

_ENUMERATORS = frozenset({"children", "named_children", CHILD_TABLE})
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_HOST_FUNCTIONS = frozenset({"pack_padded_sequence", "set_rng_state", "set_state"})


def enumerates_children(kind: type) -> bool:
    """Whether one more child would change what it does, as in `nn.Sequential`."""
    return any(not _ENUMERATORS.isdisjoint(code.co_names) for code in _code_of(kind))


def reassigns(kind: type, name: str) -> bool:
    """Whether it has `self.name = ...`, which a registered parameter would refuse."""
    return any(
        step.opname == "STORE_ATTR" and step.argval == name
        for steps in _mentions(kind, name)
        for step in steps
    )


def hands_on(kind: type, name: str) -> bool:
    """Whether it has `self.other = self.name`, which would register `other` if the value were a Parameter."""
    return any(
        _loads(first, name) and second.opname.startswith("LOAD_FAST") and third.opname == "STORE_ATTR"
        for steps in _mentions(kind, name)
        for first, second, third in zip(steps, steps[1:], steps[2:], strict=False)
    )


def stores_argument(kind: type, name: str) -> bool:
    """Whether `forward` has `self.name = x` for one of its arguments, which may need gradients."""
    for code in _code_of(kind):
        if code.co_name == "forward" and name in code.co_names:
            arguments = set(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount])
            steps = list(dis.get_instructions(code))
            for index, step in enumerate(steps):
                if step.opname == "STORE_ATTR" and step.argval == name:
                    return not arguments.isdisjoint(_variables(steps[max(index - 2, 0) : index]))
    return False


def _variables(steps: list[dis.Instruction]) -> Iterator[str]:
    for step in steps:
        if step.opname.startswith("LOAD_FAST"):
            # From Python 3.13, one instruction may load two.
            yield from step.argval if type(step.argval) is tuple else (step.argval,)


def reads_as_array(kind: type, name: str) -> bool:
    """Whether it has `self.name.numpy()`."""
    return any(
        _loads(first, name) and _loads(second, "numpy")
        for steps in _mentions(kind, name)
        for first, second in itertools.pairwise(steps)
    )


def passes_to_host_function(kind: type, name: str) -> bool:
    """Whether it reads `self.name` on a line that calls a function with an argument for the CPU alone."""
    for steps in _mentions(kind, name):
        calls = {_line(step) for step in steps if type(step.argval) is str and step.argval in _HOST_FUNCTIONS}
        if any(_loads(step, name) and _line(step) in calls for step in steps):
            return True
    return False


def skips_super(kind: type, method: str) -> bool:
    """Whether its override of `to` or a kindred method never reaches that of `nn.Module`."""
    function = getattr(kind, method)
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or function is getattr(nn.Module, method):
        return False
    return overrides.skips_super(code.co_names)


def _loads(step: dis.Instruction, name: str) -> bool:
    return step.opname in _LOADS and step.argval == name


def _line(step: dis.Instruction) -> int | None:
    return step.positions.lineno if step.positions else None


def _mentions(kind: type, name: str) -> Iterator[list[dis.Instruction]]:
    return (list(dis.get_instructions(code)) for code in _code_of(kind) if name in code.co_names)


def _code_of(kind: type) -> Iterator[types.CodeType]:
    """All that can run after construction."""
    pending = [
        function.__code__
        for base in kind.__mro__
        if base is not nn.Module
        for name, member in vars(base).items()
        if name != "__init__"
        for function in _functions_in(member)
    ]
    while pending:
        code = pending.pop()
        yield code
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]


def _functions_in(member: object) -> Iterator[types.FunctionType]:
    for function in (member.fget, member.fset) if type(member) is property else (member,):
        while type(function) is types.FunctionType:
            yield function
            function = vars(function).get("__wrapped__")
