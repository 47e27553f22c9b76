"""Classes: their bases, their members, and whether they are torch modules."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import cached_property

from torchstray.lint.project import FRAMEWORK_BASES, Definition, File, FunctionNode, Resolution, top_level

_MODULE_PREFIXES = (
    "torch.nn.",
    "torchmetrics.Metric",
    "torchmetrics.metric.Metric",
    "torchvision.models.",
    "gpytorch.Module",
    "gpytorch.kernels.",
    "gpytorch.likelihoods.",
    "gpytorch.means.",
    "gpytorch.models.",
    "mmengine.model.",
    "timm.models.",
    "torch_geometric.nn.",
)
_FROM_A_STAR_IMPORT = ("Module", "nn.Module")
_PLAIN_BASES = frozenset({"object", "ABC", "Generic", "Protocol", "NamedTuple", "Function", "dict", "list"})
_NOT_MODULES = frozenset({"Parameter", "Buffer", "UninitializedParameter", "PackedSequence"})
_MAX_ALIAS_CHAIN = 8


def last_part(dotted: str) -> str:
    return dotted.rpartition(".")[2]


def is_module_name(dotted: str) -> bool:
    """Whether a name from outside the project is known to be a module class."""
    name = last_part(dotted)
    if name in FRAMEWORK_BASES or name.endswith("PreTrainedModel") or dotted in _FROM_A_STAR_IMPORT:
        return True
    return dotted.startswith(_MODULE_PREFIXES) and name.lstrip("_")[:1].isupper() and name not in _NOT_MODULES


def decorators_of(node: FunctionNode | ast.ClassDef) -> set[str]:
    """The last part of each decorator's name."""
    names = set()
    for decorator in node.decorator_list:
        match decorator.func if isinstance(decorator, ast.Call) else decorator:
            case ast.Name(id=name) | ast.Attribute(attr=name):
                names.add(name)
    return names


def resolve_expression(file: File, node: ast.expr, depth: int = 0) -> Resolution:
    """What a dotted name at the top of a file stands for, through aliases such as `Base = nn.Module`."""
    found: Resolution = None
    match node:
        case ast.Name(id=name):
            found = file.resolve(name) or name
        case ast.Subscript(value=generic):
            return resolve_expression(file, generic, depth)
        case ast.Attribute(value=value, attr=name):
            owner = resolve_expression(file, value, depth)
            if isinstance(owner, str):
                return f"{owner}.{name}"
            found = owner.member(name) if isinstance(owner, File) else None
    if isinstance(found, Definition) and isinstance(found.node, ast.Assign) and depth < _MAX_ALIAS_CHAIN:
        return resolve_expression(found.file, found.node.value, depth + 1) or found
    return found


@dataclass(frozen=True, slots=True)
class Member:
    """A method or class attribute, with the class that defines it."""

    owner: Class
    node: FunctionNode | ast.Assign | ast.AnnAssign


class Class:
    def __init__(self, file: File, node: ast.ClassDef) -> None:
        self.file = file
        self.node = node
        self.name = node.name
        self.lineage: list[Class] = [self]
        """This class and its bases in the project, in the order in which a method is looked up."""
        self.foreign_bases: list[str] = []
        """The dotted names of the bases whose source is not read."""

    @staticmethod
    def of(file: File, node: ast.ClassDef) -> Class:
        known = file.classes
        if node not in known:
            # Known before its bases are, so that a class that inherits from itself ends.
            known[node] = Class(file, node)
            known[node]._inherit()
        return known[node]

    def _inherit(self) -> None:
        for expression in self.node.bases:
            base = resolve_expression(self.file, expression)
            if not (isinstance(base, Definition) and isinstance(base.node, ast.ClassDef)):
                self.foreign_bases.append(base if isinstance(base, str) else "")
            elif base.node.name in FRAMEWORK_BASES or base.node is self.node:
                self.foreign_bases.append(base.node.name)
            else:
                parent = Class.of(base.file, base.node)
                inherited = [cls for cls in parent.lineage if cls is not self]
                self.lineage = [cls for cls in self.lineage if cls not in inherited] + inherited
                self.foreign_bases += parent.foreign_bases

    @cached_property
    def own(self) -> dict[str, Member]:
        members = {}
        for node in top_level(self.node.body):
            match node:
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    if not decorators_of(node) & {"setter", "deleter", "overload"}:
                        members[node.name] = Member(self, node)
                case ast.Assign(targets=[ast.Name(id=name), *_]):
                    members[name] = Member(self, node)
                case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr()):
                    members[name] = Member(self, node)
        return members

    @cached_property
    def members(self) -> dict[str, Member]:
        return {name: member for cls in reversed(self.lineage) for name, member in cls.own.items()}

    def inherited(self, name: str, after: Class) -> Member | None:
        """What `super().name` finds from inside `after`."""
        rest = self.lineage[self.lineage.index(after) + 1 :] if after in self.lineage else []
        return next((cls.own[name] for cls in rest if name in cls.own), None)

    @cached_property
    def fields(self) -> list[str]:
        """The annotated names, which are a dataclass's or named tuple's arguments."""
        return [
            node.target.id
            for cls in reversed(self.lineage)
            for node in cls.node.body
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
        ]

    @cached_property
    def has_unknown_base(self) -> bool:
        """Whether some base may hold or register state that cannot be seen."""
        return not all(
            last_part(base) in _PLAIN_BASES or (last_part(base) == "Module" and is_module_name(base))
            for base in self.foreign_bases
        )

    @cached_property
    def may_have_hooks(self) -> bool:
        """Whether a library may call its methods. What torch's own layers call is known."""
        return any(
            last_part(base) not in _PLAIN_BASES
            and not (base.startswith("torch.nn.") or base in _FROM_A_STAR_IMPORT)
            for base in self.foreign_bases
        )

    @cached_property
    def is_module(self) -> bool:
        if any(map(is_module_name, self.foreign_bases)):
            return True
        forward = self.members.get("forward")
        if any(base.startswith("torch.") for base in self.foreign_bases):
            return False  # A distribution, a data set or the like.
        if not self.has_unknown_base or forward is None or not isinstance(forward.node, ast.FunctionDef):
            return False
        return "staticmethod" not in decorators_of(forward.node)

    @cached_property
    def is_distribution(self) -> bool:
        return not self.is_module and any(".distributions." in base for base in self.foreign_bases)
