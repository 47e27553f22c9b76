"""The `help` for a stray in an attribute. The linter and the runtime each describe it as a `StrayCode`."""

import ast
import copy
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from torchstray.rules import Rule
from torchstray.rules.remedies import REPAIR, called_name, key_by_device, quoted, string_literal

_FACTORIES = frozenset({"zeros", "ones", "full", "eye", "rand", "randn", "arange", "linspace", "tensor"})


class Place(Enum):
    """Where a stray lies in its module's attribute."""

    ATTRIBUTE = auto()
    CLASS_ATTRIBUTE = auto()
    CACHED_PROPERTY = auto()
    LIST = auto()
    DICT = auto()
    LIST_OF_LISTS = auto()
    MEMOISER = auto()
    INSIDE = auto()
    """In a helper object, a closure, or containers of other shapes."""


@dataclass(frozen=True, kw_only=True)
class StrayCode:
    """How the source keeps a stray."""

    name: str
    """Of the module's attribute."""
    place: Place
    file: ast.Module | None
    method: str | None
    """The one that has the blamed line. None outside the module's methods."""
    statement: ast.stmt | None
    """The blamed one."""
    initial: ast.expr | None = None
    """What `__init__` first assigns to it."""
    is_updated: bool = False
    """A call of the model sets it anew."""
    is_derived: bool = False
    """It was computed once from a parameter."""
    is_trainable: bool = False
    alias_of: str | None = None
    """The registered tensor that it shares memory with, from the same module."""
    layer: str | None = None
    """For a layer `INSIDE`: code that gives the layer itself."""

    @property
    def is_direct(self) -> bool:
        return self.place in (Place.ATTRIBUTE, Place.CLASS_ATTRIBUTE, Place.CACHED_PROPERTY)

    @property
    def collection(self) -> str | None:
        """The end of a name such as `ModuleList`."""
        return {Place.LIST: "List", Place.DICT: "Dict"}.get(self.place)

    @property
    def assignment(self) -> tuple[str, ast.expr | None]:
        """The attribute as the blamed line spells it, and what that line assigns to it."""
        match self.statement:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
                if getattr(target, "attr", None) == self.name:
                    return ast.unparse(target), value
                if getattr(target, "id", None) == self.name and self.place is Place.CLASS_ATTRIBUTE:
                    return f"self.{self.name}", value
        return f"self.{self.name}", None

    @property
    def value(self) -> ast.expr | None:
        return self.assignment[1]

    @property
    def text(self) -> str:
        return quoted(self.value)

    @property
    def nn(self) -> str:
        """How the file spells `torch.nn`."""
        aliases = [each for node in getattr(self.file, "body", ()) for each in getattr(node, "names", ())]
        imported = {each.asname or each.name for each in aliases if isinstance(each, ast.alias)}
        return "nn" if not imported or "nn" in imported else "torch.nn"

    def wrapped(self, wrapper: str, options: str = "", value: ast.expr | None = None) -> str:
        """The blamed line with its value wrapped, or a line to add after it."""
        target, text = self.assignment[0], quoted(value or self.value)
        if text != "...":
            return f"{target} = {self.nn}.{wrapper}({text}{options})"
        # A buffer cannot take the place of a plain attribute.
        held = f'vars({target.rpartition(".")[0]}).pop("{self.name}")' if wrapper == "Buffer" else target
        return f"{target} = {self.nn}.{wrapper}({held}{options})  # after this line"


def stray_remedy(rule: Rule, code: StrayCode) -> str:
    """The code that registers the stray, in the user's own names."""
    return _REMEDIES[rule](code)


def _constant(code: StrayCode) -> str:
    held, key = f"self.{code.name}", string_literal(code.name)
    if code.collection and not code.is_updated:
        return f"{held} = torchstray.Buffer{code.collection}({held}, persistent=False)  # once it is filled"
    if not code.is_direct:
        return REPAIR
    if code.place is Place.CLASS_ATTRIBUTE:
        return f"self.register_buffer({key}, {code.text}, persistent=False)  # in __init__, instead"
    if code.method is None and code.value is None:
        return f"module.register_buffer({key}, tensor, persistent=False)  # instead of assigning it"
    is_declared = isinstance(code.initial, ast.Constant)
    if code.method in ("__init__", None) and not is_declared:
        return code.wrapped("Buffer", ", persistent=False")
    match code.initial:
        case ast.Constant(int() | float() as number):  # A running total must now start as a tensor.
            initial = f"torch.tensor({float(number)})"
        case _:
            initial = "None"
    return f"self.register_buffer({key}, {initial}, persistent=False)  # in __init__"


def _cache(code: StrayCode) -> str:
    if code.place is Place.CACHED_PROPERTY:
        return f"@property  # not a cached one\ndef {code.name}(self): ..."
    if code.place is Place.MEMOISER:
        return key_by_device(code.name)
    return _computed_at_each_use(code) if code.is_derived else _constant(code)


def _computed_at_each_use(code: StrayCode) -> str:
    return f"@property\ndef {code.name}(self):\n    return {code.text}"


def _parameter(code: StrayCode) -> str:
    if code.collection:
        return code.wrapped(f"Parameter{code.collection}")
    if not code.is_direct:
        return REPAIR
    return code.wrapped("Parameter", value=_rewritten(code.value, _WithoutGradient()))


def _demoted(code: StrayCode) -> str:
    if not (code.is_direct or code.collection):
        return f"{code.nn}.Parameter(tensor.to(device))  # convert first, wrap last"
    return code.wrapped(f"Parameter{code.collection or ''}", value=_rewritten(code.value, _WithoutGradient()))


def _module(code: StrayCode) -> str:
    if code.collection:
        return code.wrapped(f"Module{code.collection}")
    if code.place is Place.LIST_OF_LISTS:
        return f"self.{code.name} = {code.nn}.ModuleList(map({code.nn}.ModuleList, self.{code.name}))"
    if code.layer == "self":  # `deepcopy` shares functions, so this one still calls the original model.
        return f"def {code.name}(self, ...):  # a method, which follows a copy of the model"
    if code.layer and code.layer.isidentifier():
        return f"self.{code.layer} = {code.layer}  # as well"
    return f"self.{code.name}_module = {code.layer}" if code.layer else REPAIR


def _distribution(code: StrayCode) -> str:
    if code.value is None or not code.is_direct or (code.is_updated and code.method != "__init__"):
        return REPAIR
    lifter = _LiftTensors(code.name)
    value = ast.unparse(_rewritten(code.value, lifter) or code.value)
    if not lifter.lifted:
        return _computed_at_each_use(code) if "self." in value else REPAIR
    wrap = "Parameter({})" if code.is_trainable else "Buffer({}, persistent=False)"
    lines = [
        f"self.{name} = {code.nn}.{wrap.format(ast.unparse(part))}" for name, part in lifter.lifted.items()
    ]
    return "\n".join([*lines, "", "@property", f"def {code.name}(self):", f"    return {value}"])


def _alias(code: StrayCode) -> str:
    name, original = code.name, f"self.{code.alias_of or 'original'}"
    if not code.is_direct:
        return f"{original}  # read it by this name at each use, not through `{name}`"
    is_view = code.text.startswith("self.") and code.text != original
    if is_view and original.rpartition(".")[2] in code.text:
        return _computed_at_each_use(code)
    return (
        f"@property\ndef {name}(self):\n    return {original}\n\n"
        f"@{name}.setter\ndef {name}(self, value):\n    {original} = value"
    )


_REMEDIES: dict[Rule, Callable[[StrayCode], str]] = {
    Rule.UNREGISTERED_TENSOR: _constant,
    Rule.BYPASSED_TO: _constant,
    Rule.REPEATED_TRANSFER: _constant,
    Rule.STALE_CACHE: _cache,
    Rule.UNREGISTERED_PARAMETER: _parameter,
    Rule.DEMOTED_PARAMETER: _demoted,
    Rule.UNREGISTERED_MODULE: _module,
    Rule.UNREGISTERED_DISTRIBUTION: _distribution,
    Rule.STALE_ALIAS: _alias,
}


def _rewritten(expression: ast.expr | None, transformer: ast.NodeTransformer) -> ast.expr | None:
    rewritten: ast.expr | None = expression and transformer.visit(copy.deepcopy(expression))
    return rewritten


class _WithoutGradient(ast.NodeTransformer):
    """Strips what made the value trainable, so that one `Parameter` can go around all of it."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(func=ast.Attribute(value=receiver, attr="requires_grad_")):
                return receiver
            case ast.Call(args=[data, *_]) if called_name(node) in ("Parameter", "Variable"):
                return data
        node.keywords = [keyword for keyword in node.keywords if keyword.arg != "requires_grad"]
        return node


class _LiftTensors(ast.NodeTransformer):
    """Replaces each `torch.f(...)` among a distribution's arguments with an attribute of its own."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.lifted: dict[str, ast.expr] = {}

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node.func:
            case ast.Attribute(ast.Name("torch"), made) if made in _FACTORIES or "self." not in ast.unparse(
                node
            ):
                name = f"{self.prefix}_{made}"
            case _:  # What is computed from the model's own tensors must be computed at each use.
                return self.generic_visit(node)
        name += f"_{len(self.lifted)}" * (name in self.lifted)
        self.lifted[name] = node
        return ast.Attribute(ast.Name("self"), name)
