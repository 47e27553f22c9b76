"""The code that mends a stray, in the user's own names where the source shows them."""

import ast
import copy
from collections.abc import Callable

from torch import nn

from torchstray.analysis.classes import source_of
from torchstray.analysis.source import tree_of
from torchstray.analysis.strays import Stray
from torchstray.rules import Rule
from torchstray.state.reference import ReferenceKind

_REPAIR = "torchstray.repair(model)  # before the move"
_LONGEST_EXPRESSION = 80
_FACTORIES = frozenset({"zeros", "ones", "full", "eye", "rand", "randn", "arange", "linspace", "tensor"})


def remedy_for(stray: Stray) -> str:
    if stray.origin.in_library and stray.derived_from is None:
        return _REPAIR
    return _REMEDIES[stray.rule](_Wording(stray))


class _Wording:
    def __init__(self, stray: Stray) -> None:
        self.stray = stray
        self.attribute = stray.subject.attribute
        self.name = str(self.attribute.key)
        self.store = stray.origin.store if stray.origin.is_own else None
        self.is_direct = stray.subject is self.attribute
        self.in_collection = (
            stray.subject.parent is self.attribute and stray.subject.slot is ReferenceKind.ITEM
        )
        self.is_dict = isinstance(self.attribute.value, dict)
        self.nn = "nn" if _imports_nn(stray) else "torch.nn"

    @property
    def expression(self) -> ast.expr | None:
        """What the blamed line assigns to the attribute."""
        return self.store.value if self.store and not self.store.fills else None

    def assignment(self, wrapper: str, options: str = "", value: ast.expr | None = None) -> str:
        """The blamed line with its value wrapped, or a line to add after it."""
        value = value or self.expression
        text = ast.unparse(value) if value else ""
        if not text or len(text) > _LONGEST_EXPRESSION:
            return f"self.{self.name} = {self.nn}.{wrapper}(self.{self.name}{options})  # after this line"
        return f"self.{self.name} = {self.nn}.{wrapper}({text}{options})"


def _imports_nn(stray: Stray) -> bool:
    tree = tree_of(stray.origin.location.file) if stray.origin.location else None
    aliases = [alias for node in (tree.body if tree else ()) for alias in getattr(node, "names", ())]
    return not aliases or any((getattr(a, "asname", None) or getattr(a, "name", "")) == "nn" for a in aliases)


def _constant(words: _Wording) -> str:
    store = words.store
    if words.in_collection and not words.stray.origin.is_updated:
        wrapper = "BufferDict" if words.is_dict else "BufferList"
        held = f"self.{words.name}"
        return f"{held} = torchstray.{wrapper}({held}, persistent=False)  # once it is filled"
    if not words.is_direct:
        return _REPAIR
    if words.attribute.slot is ReferenceKind.CLASS_ATTRIBUTE:
        value = ast.unparse(words.expression) if words.expression else "..."
        return f'self.register_buffer("{words.name}", {value}, persistent=False)  # in __init__, instead'
    if store is None:
        return f'module.register_buffer("{words.name}", tensor, persistent=False)  # instead of assigning it'
    if store.method != "__init__" or store.is_placeholder:
        return f'self.register_buffer("{words.name}", {_first_value(words)}, persistent=False)  # in __init__'
    return words.assignment("Buffer", ", persistent=False")


def _first_value(words: _Wording) -> str:
    """A running total that starts as a number must start as a tensor, once it is a buffer."""
    stores = source_of(type(words.stray.subject.owner)).stores
    starts = (store.value for store in stores if store.method == "__init__" and store.chain == (words.name,))
    match next(starts, None):
        case ast.Constant(int() | float() as number):
            return f"torch.tensor({float(number)})"
    return "None"


def _cache(words: _Wording) -> str:
    stray = words.stray
    if words.store and isinstance(words.store.statement, ast.FunctionDef) and words.is_direct:
        return f"@property  # not a cached one\ndef {words.name}(self): ..."
    if any(step.slot is ReferenceKind.MEMO for step in stray.subject.lineage()):
        return f"def {words.name}(self, ...):  # without the cache, or with the device among its arguments"
    return _computed_at_each_use(words) if stray.derived_from else _constant(words)


def _computed_at_each_use(words: _Wording) -> str:
    value = ast.unparse(words.expression) if words.expression else "..."
    return f"@property\ndef {words.name}(self):\n    return {value}"


def _parameter(words: _Wording) -> str:
    if words.in_collection:
        return words.assignment("ParameterDict" if words.is_dict else "ParameterList")
    if not words.is_direct:
        return _REPAIR
    return words.assignment("Parameter", value=_rewritten(words.expression, _WithoutGradient()))


def _demoted(words: _Wording) -> str:
    if words.in_collection:
        wrapper = "ParameterDict" if words.is_dict else "ParameterList"
        return words.assignment(wrapper, value=_rewritten(words.expression, _WithoutGradient()))
    if not words.is_direct:
        return f"{words.nn}.Parameter(tensor.to(device))  # convert first, wrap last"
    return words.assignment("Parameter", value=_rewritten(words.expression, _WithoutGradient()))


def _module(words: _Wording) -> str:
    if words.in_collection:
        return words.assignment("ModuleDict" if words.is_dict else "ModuleList")
    parent = words.stray.subject.parent
    if (
        parent
        and parent.parent is words.attribute
        and isinstance(parent.value, list | tuple)
        and not words.is_dict
        and all(isinstance(item, nn.Module) for item in parent.value)
    ):
        return f"self.{words.name} = {words.nn}.ModuleList(map({words.nn}.ModuleList, self.{words.name}))"
    if parent and words.stray.subject.slot is ReferenceKind.CELL:
        variable = parent.value.__code__.co_freevars[words.stray.subject.key]
        if variable == "self":  # `deepcopy` shares functions, so this one still calls the original model.
            return f"def {words.name}(self, ...):  # a method, which follows a copy of the model"
        return f"self.{variable} = {variable}  # as well"
    if any(step.slot is ReferenceKind.ITEM for step in words.stray.subject.lineage()):
        return _REPAIR  # Registering this one would leave the container's other layers.
    return f"self.{words.name}_module = self.{words.stray.subject.path_from(words.attribute.parent)}"


def _distribution(words: _Wording) -> str:
    call = words.expression
    if call is None or not words.is_direct or words.stray.origin.is_cache:
        return _REPAIR
    lifter = _LiftTensors(words.name)
    value = ast.unparse(_rewritten(call, lifter) or call)
    if not lifter.lifted:
        return (
            _computed_at_each_use(words) if words.stray.derived_from or words.stray.aliased_path else _REPAIR
        )
    wrap = "Parameter({})" if words.stray.trainable else "Buffer({}, persistent=False)"
    lines = [
        f"self.{name} = {words.nn}.{wrap.format(ast.unparse(part))}" for name, part in lifter.lifted.items()
    ]
    return "\n".join([*lines, "", "@property", f"def {words.name}(self):", f"    return {value}"])


def _alias(words: _Wording) -> str:
    name, holder = words.name, words.attribute.parent
    aliased_path = (words.stray.aliased_path or "").removeprefix(f"{holder.path}." if holder else "")
    if not words.is_direct:
        return f"self.{aliased_path}  # read it by this name at each use, not through `{name}`"
    view = ast.unparse(words.expression) if words.expression else ""
    if (
        view.startswith("self.")
        and view != f"self.{aliased_path}"
        and aliased_path.rpartition(".")[2] in view
    ):
        return _computed_at_each_use(words)
    return (
        f"@property\ndef {name}(self):\n    return self.{aliased_path}\n\n"
        f"@{name}.setter\ndef {name}(self, value):\n    self.{aliased_path} = value"
    )


_REMEDIES: dict[Rule, Callable[[_Wording], str]] = {
    Rule.UNREGISTERED_TENSOR: _constant,
    Rule.BYPASSED_TO: _constant,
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
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=[data, *_]):
                if name in (nn.Parameter.__name__, "Variable"):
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
