"""What a call runs, where a function is called, and which classes share an object's attributes."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from torchstray.lint.classes import Class, decorators_of, resolve_expression
from torchstray.lint.codebase import Codebase
from torchstray.lint.project import Definition, File, FunctionNode, Resolution, imports_of
from torchstray.lint.safety.variables import bindings_at, home_of, is_read, references, scope_of

PLAIN_DECORATORS = frozenset(
    {"staticmethod", "classmethod", "property", "no_grad", "inference_mode", "enable_grad", "autocast"}
    | {"abstractmethod", "override", "dataclass", "final"}
)
"""They pass arguments and results on as they are."""


@dataclass(frozen=True)
class Callee:
    function: FunctionNode | ast.Lambda
    is_bound: bool = False
    """Its first parameter is not among the call's arguments."""

    @property
    def positional(self) -> list[ast.arg]:
        return [*self.function.args.posonlyargs, *self.function.args.args][self.is_bound :]

    def parameters_for(self, call: ast.Call, argument: ast.AST) -> list[ast.arg]:
        """The parameters that may receive one argument or keyword of `call`."""
        spec = self.function.args
        named = [*self.positional, *spec.kwonlyargs]
        if isinstance(argument, ast.keyword):
            chosen = [each for each in named if argument.arg in (each.arg, None)]
            return chosen if chosen and argument.arg else [*chosen, *filter(None, [spec.kwarg])]
        index = next(index for index, each in enumerate(call.args) if each is argument)
        if any(isinstance(each, ast.Starred) for each in call.args[: index + 1]):
            return [*self.positional, *filter(None, [spec.vararg])]
        return self.positional[index : index + 1] or list(filter(None, [spec.vararg]))


def resolve(code: Codebase, node: ast.expr) -> Resolution:
    """What a dotted name stands for. None for a local variable, or any other expression."""
    root, attributes = node, list[str]()
    while isinstance(root, ast.Attribute):
        attributes.insert(0, root.attr)
        root = root.value
    if not isinstance(root, ast.Name):
        return None
    file = code.file_of(node)
    if home_of(code, root.id, root) is file.tree and not _is_redefined(code, root.id, file):
        is_variable = root.id not in file.bindings and bindings_at(code, root.id, root)
        found = None if is_variable else resolve_expression(file, node)
    else:
        found = _local_definition(code, root)
        if attributes:
            found = ".".join([found, *attributes]) if isinstance(found, str) else None
    if isinstance(found, Definition):
        code.adopt(found.file, found.node)
    return found


def _is_redefined(code: Codebase, name: str, file: File) -> bool:
    """Whether the file defines it more than once, as notebooks do, so that the place of a use decides."""
    definitions = (
        each for each in code.mentions(name, file) if isinstance(each, FunctionNode | ast.ClassDef)
    )
    return sum(scope_of(code, each) is file.tree for each in definitions) > 1


def _local_definition(code: Codebase, name: ast.Name) -> Resolution:
    file = code.file_of(name)
    match bindings_at(code, name.id, name):
        case [ast.FunctionDef() | ast.ClassDef() as node]:
            return Definition(file, node)
        case [ast.alias() as alias] if isinstance(
            statement := code.parent(alias), ast.Import | ast.ImportFrom
        ):
            return file.follow(dict(imports_of(statement))[name.id])
    return None


def library_name(code: Codebase, node: ast.expr) -> str:
    """`torch.nn.Linear` or `len` for what is not the project's own, and otherwise nothing."""
    found = resolve(code, node)
    return found if isinstance(found, str) else ""


def class_at(code: Codebase, node: ast.ClassDef) -> Class:
    cls = Class.of(code.file_of(node), node)
    for each in cls.lineage:
        code.adopt(each.file, each.node)
    return cls


def class_of_self(code: Codebase, node: ast.AST) -> Class | None:
    """The class around `self`, `cls` or `super()`. None for any other expression."""
    match node:
        case ast.Name("self" | "cls") | ast.Call(ast.Name("super")):
            owner = next((each for each in code.ancestors(node) if isinstance(each, ast.ClassDef)), None)
            return class_at(code, owner) if owner else None
    return None


def subclasses(code: Codebase, cls: Class) -> list[Class]:
    """`cls` and all that inherit from it."""

    def collect() -> list[Class]:
        found = [cls]
        for each in found:
            parents = (code.parent(node) for node in references(code, each.name, each.node))
            children = {class_at(code, node): None for node in parents if isinstance(node, ast.ClassDef)}
            found += [child for child in children if child not in found]
        return found

    return code.once(("subclasses", cls), collect)


def family(code: Codebase, cls: Class) -> list[Class]:
    """The classes whose methods may run on an object that has the methods of `cls`."""
    return list({base: None for each in subclasses(code, cls) for base in each.lineage})


def own_attributes(code: Codebase, cls: Class, name: str) -> Iterator[ast.Attribute]:
    """Each `self.name` in the family of `cls`."""
    members = family(code, cls)
    for file in {each.file: None for each in members}:
        for node in code.mentions(name, file):
            if isinstance(node, ast.Attribute) and class_of_self(code, node.value) in members:
                yield node


def methods_named(code: Codebase, cls: Class, name: str) -> list[FunctionNode]:
    nodes = [(each, each.own[name].node) for each in family(code, cls) if name in each.own]
    for each, node in nodes:
        code.adopt(each.file, node)
    return [node for _, node in nodes if isinstance(node, FunctionNode)]


def callees(code: Codebase, function: ast.expr) -> list[Callee]:
    """The functions of the project that calling `function` may run. Empty if they are not known."""
    found = resolve(code, function)
    if isinstance(function, ast.Lambda):
        return [Callee(function)]
    if isinstance(found, Definition) and isinstance(found.node, FunctionNode):
        return [Callee(found.node)] if decorators_of(found.node) <= PLAIN_DECORATORS else []
    if isinstance(found, Definition) and isinstance(found.node, ast.ClassDef):
        member = class_at(code, found.node).members.get("__init__")
        if member is None or not isinstance(member.node, FunctionNode):
            return []
        code.adopt(member.owner.file, member.node)
        return [Callee(member.node, is_bound=True)]
    if found is not None or not isinstance(function, ast.Attribute):
        return []
    methods = _methods_called_by(code, function)
    if any(not decorators_of(node) <= PLAIN_DECORATORS - {"property"} for node in methods):
        return []
    return [Callee(node, "staticmethod" not in decorators_of(node)) for node in methods]


def _methods_called_by(code: Codebase, attribute: ast.Attribute) -> list[FunctionNode]:
    """Known only on `self`, `super()`, and a variable that is given a new object of the project."""
    if cls := class_of_self(code, attribute.value):
        methods = methods_named(code, cls, attribute.attr)
        if isinstance(attribute.value, ast.Call):
            return [node for node in methods if node not in cls.node.body]
        return methods
    sources = [attribute.value]
    if isinstance(attribute.value, ast.Name):
        bindings = bindings_at(code, attribute.value.id, attribute.value)
        sources = [getattr(code.parent(each), "value", attribute) for each in bindings]
    methods = []
    for source in sources:
        made = resolve(code, source.func) if isinstance(source, ast.Call) else None
        if not (isinstance(made, Definition) and isinstance(made.node, ast.ClassDef)):
            return []
        methods += methods_named(code, class_at(code, made.node), attribute.attr)
    return methods


def uses_of(code: Codebase, function: FunctionNode) -> list[ast.expr]:
    """Every expression that may stand for `function`. For a constructor, those that stand for a class too."""
    owner = code.parent(function)
    if not isinstance(owner, ast.ClassDef):
        return references(code, function.name, function)
    cls, name = class_at(code, owner), function.name
    found: list[ast.expr] = [node for node in own_attributes(code, cls, name) if is_read(node)]
    if name == "__init__":
        found = [node for node in found if owner not in code.ancestors(node)]
        heirs = [each for each in subclasses(code, cls) if each.members[name].node is function]
        return found + [node for each in heirs for node in _constructions(code, each)]
    for file in code.load(code.search(name, rf"(?<!self)\.{name}\b"), name):
        mentions = (node for node in code.mentions(name, file) if isinstance(node, ast.Attribute))
        found += [
            node for node in mentions if not (class_of_self(code, node.value) or library_name(code, node))
        ]
    return found


def _constructions(code: Codebase, cls: Class) -> Iterator[ast.expr]:
    for node in references(code, cls.name, cls.node):
        match code.parent(node):
            case ast.ClassDef() | ast.arg() | ast.Call(ast.Name("super" | "isinstance")):
                pass
            case ast.Attribute(attr=name) if name != "__init__":
                pass
            case _:
                yield node
    for each in code.mentions("cls", cls.file):
        if isinstance(each, ast.Name) and class_of_self(code, each) in cls.lineage and call_of(code, each):
            yield each


def call_of(code: Codebase, node: ast.AST) -> ast.Call | None:
    """The call of which `node` is the function."""
    parent = code.parent(node)
    return parent if isinstance(parent, ast.Call) and parent.func is node else None


def argument_of(code: Codebase, node: ast.AST) -> tuple[ast.Call, ast.AST] | None:
    """The call that is given `node`, and the argument or keyword that holds it."""
    argument = parent if isinstance(parent := code.parent(node), ast.keyword) else node
    call = code.parent(argument)
    return (call, argument) if isinstance(call, ast.Call) and call.func is not node else None
