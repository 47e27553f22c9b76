"""Follow the objects of a module class through the project, to all that is done with them.

The result is every access to an attribute of such an object. There is none if an object may reach code that
treats a buffer unlike a plain attribute, or code that cannot be read.
"""

import ast
import re
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from torchstray.lint.classes import Class, decorators_of, last_part
from torchstray.lint.codebase import Codebase
from torchstray.lint.project import FunctionNode
from torchstray.lint.safety import torch_api as api
from torchstray.lint.safety.calls import (
    PLAIN_DECORATORS,
    argument_of,
    call_of,
    callees,
    class_at,
    class_of_self,
    family,
    library_name,
    subclasses,
    uses_of,
)
from torchstray.lint.safety.names import NamePattern
from torchstray.lint.safety.variables import (
    COMPREHENSIONS,
    bindings_at,
    is_read,
    references,
    scope_of,
    targets_given,
)
from torchstray.lint.safety.verdict import NotShownError

_LOADERS = (
    *("import_module", "__import__", "instantiate", "spec_from_file_location", "run_path", "locate"),
    "__subclasses__",
)
_TAKE_OVER = ("__init_subclass__", "__getattr__", "__getattribute__", "__setattr__", "__delattr__")
_REGISTER = frozenset({"register_buffer", "register_parameter", "add_module", "register_module"})
_COLLECT = frozenset({"append", "extend", "insert", "update", "add", "setdefault"})
_HOLDERS = (
    ast.List,
    ast.Tuple,
    ast.Set,
    ast.Dict,
    ast.Starred,
    ast.IfExp,
    ast.BoolOp,
    ast.BinOp,
    *COMPREHENSIONS,
)
_ONLOOKERS = (
    *(ast.Expr, ast.Compare, ast.If, ast.While, ast.Assert, ast.UnaryOp, ast.FormattedValue),
    *(ast.ClassDef, ast.FunctionDef, ast.arg, ast.AnnAssign),  # As a base, or in an annotation.
)
_MAX_CALLS = 3
_NOT_FOLLOWED = "passes the model on in a way that is not followed"
_WHAT_LIBRARIES_DO = {
    r"Distributed|DDP|FSDP|fully_shard": "copies rank 0's buffers to the other ranks",
    r"torch\.(?:jit|export|onnx|fx)\.": "exports the model, with its buffers and properties",
    r"skip_init": "leaves a non-persistent buffer unfilled",
    r"torch\.save|pickle|dill|joblib": "saves the whole model, and what loads it is not followed",
    r"PreTrainedModel|ModelMixin": "has `from_pretrained`, which leaves a non-persistent buffer unfilled",
    r"": "is library code, which may cast, empty or broadcast a buffer",
}


@dataclass(frozen=True)
class Access:
    name: NamePattern
    node: ast.Attribute | ast.Call
    """`model.name`, or a call such as `getattr(model, name)` or `model.register_buffer(name, ...)`."""
    receiver: ast.expr


def accesses_to(code: Codebase, cls: Class) -> list[Access]:
    """Every access to an attribute of what may be an object of `cls`."""
    return code.once(("accesses", cls), lambda: _Follower(code).accesses_to(cls))


def _effect_of(dotted: str) -> str:
    return next(text for pattern, text in _WHAT_LIBRARIES_DO.items() if re.search(pattern, dotted))


class _Follower:
    """Visits each expression that may be or hold the module, with the calls needed to get that."""

    def __init__(self, code: Codebase) -> None:
        self._code = code
        self._todo: deque[tuple[ast.AST, int]] = deque()
        self._seen: set[tuple[ast.AST, int]] = set()
        self._entered: set[Class] = set()
        self._accesses: list[Access] = []
        self._held: set[tuple[NamePattern, int]] = set()
        """The attributes in which other objects keep the module."""

    def accesses_to(self, cls: Class) -> list[Access]:
        code = self._code
        self._require_known_bases(cls)
        for loader in _LOADERS:
            for path in code.search(loader, rf"\b{loader}\("):
                if Path(path).name not in ("setup.py", "conf.py"):
                    raise NotShownError(
                        f"{code.name_of(path)} may build the model by its name, with `{loader}`"
                    )
        self._enter(cls)
        while self._todo:
            self._follow(*self._todo.popleft())
        members = family(code, cls)
        return [each for each in self._accesses if class_of_self(code, each.receiver) in (None, *members)]

    def _add(self, node: ast.AST, calls: int) -> None:
        if calls > _MAX_CALLS:
            raise self._code.doubt(node, _NOT_FOLLOWED)
        if (node, calls) not in self._seen:
            self._seen.add((node, calls))
            self._todo.append((node, calls))

    def _require_known_bases(self, cls: Class) -> None:
        for base in cls.foreign_bases:
            if not api.is_plain_base(base):
                raise self._code.doubt(
                    cls.node, f"inherits from `{last_part(base) or '...'}`, which {_effect_of(base)}"
                )
        for name in cls.own.keys() & _TAKE_OVER:
            raise self._code.doubt(cls.node, f"defines `{name}`, whose effect is not followed")
        if cls.node.keywords or not decorators_of(cls.node) <= PLAIN_DECORATORS:
            raise self._code.doubt(
                cls.node, "has a decorator or a metaclass, whose use of it is not followed"
            )

    def _enter(self, cls: Class) -> None:
        """Objects of `cls` are, or hold, the module."""
        code = self._code
        for each in family(code, cls):
            if each in self._entered:
                continue
            self._entered.add(each)
            self._require_known_bases(each)
            for node in code.walk(each.node):
                if isinstance(node, FunctionNode) and scope_of(code, node) is each.node:
                    decorators = decorators_of(node)
                    for first in [*node.args.posonlyargs, *node.args.args][
                        : "staticmethod" not in decorators
                    ]:
                        self._bind(first, int("classmethod" in decorators))
                elif isinstance(node, ast.Call) and class_of_self(code, node):
                    self._add(node, 0)
        for each in subclasses(code, cls):
            for node in references(code, each.name, each.node):
                self._add(node, 1)

    def _follow(self, node: ast.AST, calls: int) -> None:
        code, parent = self._code, self._code.parent(node)
        if given := argument_of(code, node):
            self._argument(*given, calls)
        elif (targets := targets_given(parent, node)) is not None:
            for target in targets:
                self._bind(target, calls)
        elif isinstance(parent, ast.Attribute):
            self._attribute(parent, calls)
        elif isinstance(parent, ast.Call):
            if calls:
                self._add(parent, calls - 1)
        elif isinstance(parent, ast.Return | ast.Lambda):
            self._returned(scope_of(code, node), calls)
        elif isinstance(parent, _HOLDERS):
            self._add(parent, calls)
        elif isinstance(parent, ast.Subscript):
            if parent.value is node and is_read(parent):
                self._add(parent, calls)
        elif not isinstance(parent, _ONLOOKERS) or node in getattr(parent, "decorator_list", ()):
            raise code.doubt(parent, _NOT_FOLLOWED)

    def _bind(self, target: ast.AST, calls: int) -> None:
        """`target` is given the module, or what holds it."""
        code = self._code
        match target:
            case ast.Name(name) | ast.arg(name) if not isinstance(scope_of(code, target), ast.ClassDef):
                for node in references(code, name, target):
                    self._add(node, calls)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._bind(part, calls)
            case ast.Starred(value):
                self._bind(value, calls)
            case ast.Attribute(receiver, name):
                self._keep(receiver, NamePattern(name), calls)
            case ast.Subscript(container):
                self._put_into(container, calls)
            case _:
                raise code.doubt(target, _NOT_FOLLOWED)

    def _keep(self, holder: ast.expr, name: NamePattern, calls: int) -> None:
        self._held.add((name, calls))
        for access in self._accesses:
            self._read_held(access)
        self._put_into(holder, 0)

    def _put_into(self, holder: ast.expr, calls: int) -> None:
        """The holder's other names are not known, so it must be `self`, a part of it, or new."""
        code = self._code
        if cls := class_of_self(code, holder):
            self._enter(cls)
        elif isinstance(holder, ast.Name):
            if not all(self._is_new_container(each) for each in bindings_at(code, holder.id, holder)):
                raise code.doubt(code.parent(holder), _NOT_FOLLOWED)
            self._bind(holder, calls)
        else:
            self._bind(holder, calls)

    def _is_new_container(self, binding: ast.AST) -> bool:
        match getattr(self._code.parent(binding), "value", None):
            case ast.List() | ast.Dict() | ast.ListComp() | ast.DictComp():
                return True
            case ast.Call(function):
                return library_name(self._code, function) in api.PASS_ON - {"next"}
        return False

    def _record(self, name: NamePattern, node: ast.Attribute | ast.Call, receiver: ast.expr) -> None:
        self._accesses.append(Access(name, node, receiver))
        self._read_held(self._accesses[-1])

    def _read_held(self, access: Access) -> None:
        if is_read(access.node) or getattr(getattr(access.node, "func", None), "id", "") == "getattr":
            for name, calls in self._held:
                if name.may_be(access.name):
                    self._add(access.node, calls)

    def _attribute(self, node: ast.Attribute, calls: int) -> None:
        code, name = self._code, node.attr
        self._record(NamePattern(name), node, node.value)
        if calls and not is_read(node):
            raise code.doubt(code.parent(node), "sets an attribute of the class, which would hide a buffer")
        call = call_of(code, node)
        # What an override passes on to its base class is judged where the override is called.
        overrides = isinstance(node.value, ast.Call) and getattr(scope_of(code, node), "name", "") == name
        overrides = overrides and not name.startswith("__") and call is not None and _passes_on(call)
        if (
            name in api.MODULE_GIVES_MODULES
            or name == "__class__"
            or (overrides and name in ("to", "_apply"))
        ):
            self._add(node, calls + 1)
        elif name in ("module", "_modules", "_orig_mod"):
            self._add(node, calls)
        elif name == "to" and call and api.only_moves(call):
            self._add(call, calls)
        elif name == "to" or name in api.MODULE_CASTS:
            raise code.doubt(call or node, "may cast the model, and a buffer with it")
        elif name == "to_empty" or (call and any(each.arg == "assign" for each in call.keywords)):
            raise code.doubt(call or node, "replaces the model's tensors, and fills no non-persistent buffer")
        elif name in api.MODULE_INTERNALS:
            raise code.doubt(call or node, "tells buffers from plain attributes")
        elif name in _REGISTER:
            given = call.args[0] if call and call.args else node
            # Only a buffer can share its name with an attribute that is assigned a plain tensor.
            if name == "register_buffer" or isinstance(given, ast.Constant):
                self._record(NamePattern.of(given), call or node, node.value)
        elif name == "apply" or re.fullmatch(r"_?register_\w*hook", name):
            self._given_to_callback(node, call)

    def _given_to_callback(self, node: ast.Attribute, call: ast.Call | None) -> None:
        functions = callees(self._code, call.args[0]) if call and call.args else []
        if not (call and functions and all(each.positional for each in functions)):
            raise self._code.doubt(call or node, _NOT_FOLLOWED)
        for each in functions:
            self._bind(each.positional[0], 0)
        if node.attr == "apply":
            self._add(call, 0)

    def _argument(self, call: ast.Call, argument: ast.AST, calls: int) -> None:
        code, function = self._code, call.func
        dotted = library_name(code, function)
        if dotted in api.ONLY_LOOK:
            return
        if dotted in api.PASS_ON or dotted == "type":
            self._add(call, calls + (dotted == "type"))
        elif dotted in ("getattr", "hasattr", "delattr", "setattr") and len(call.args) > 1:
            if argument is call.args[0]:
                self._record(NamePattern.of(call.args[1]), call, call.args[0])
            elif dotted == "setattr":
                self._keep(call.args[0], NamePattern.of(call.args[1]), calls)
            else:
                self._add(call, calls)
        elif dotted:
            raise code.doubt(call, _effect_of(dotted))
        elif functions := callees(code, function):
            for parameter in (each for callee in functions for each in callee.parameters_for(call, argument)):
                self._bind(parameter, calls)
        elif isinstance(function, ast.Attribute) and function.attr in _REGISTER and call.args:
            self._keep(function.value, NamePattern.of(call.args[0]), calls)
        elif isinstance(function, ast.Attribute) and function.attr in _COLLECT:
            self._put_into(function.value, calls)
        elif (
            isinstance(function, ast.Attribute)
            and function.attr == "__init__"
            and class_of_self(code, function.value)
        ):
            self._put_into(function.value, calls)  # As `nn.Sequential` takes its layers.
        else:
            raise code.doubt(call, "gives the model to code that is not known")

    def _returned(self, function: ast.AST, calls: int) -> None:
        code = self._code
        if isinstance(function, ast.Lambda):
            self._add(function, calls + 1)
            return
        if not isinstance(function, FunctionNode) or not decorators_of(function) <= PLAIN_DECORATORS:
            raise code.doubt(function, _NOT_FOLLOWED)
        owner = code.parent(function)
        is_own = isinstance(owner, ast.ClassDef) and class_at(code, owner) in self._entered
        if is_own and function.name in api.MODULE_GIVES_MODULES | {"to", "_apply", "__getitem__", "__iter__"}:
            return  # Its result is followed wherever it is called on the module.
        if function.name == "forward" or function.name.startswith("__"):
            raise code.doubt(function, _NOT_FOLLOWED)
        for node in uses_of(code, function):
            self._add(node, calls + ("property" not in decorators_of(function)))


def _passes_on(call: ast.Call) -> bool:
    given = [*call.args, *(each.value for each in call.keywords)]
    return all(
        isinstance(getattr(each, "value", each) if isinstance(each, ast.Starred) else each, ast.Name)
        for each in given
    )
