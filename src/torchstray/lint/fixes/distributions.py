"""Turning a stored distribution into buffers, and a property that builds it from them."""

import ast
import re

from torchstray.lint.codebase import Span
from torchstray.lint.diagnostic import Fix
from torchstray.lint.fixes.buffers import attribute_of, block_around, require_own_name, seen_risk
from torchstray.lint.fixes.rewrite import NoSureEditError, Rewrite, assignment_of, require
from torchstray.lint.flow.frame import Arguments
from torchstray.lint.flow.trace import Trace
from torchstray.lint.flow.values import Data, Grad, MemberKind, Value, is_number
from torchstray.lint.safety.distribution_claims import CanRebuildDistribution
from torchstray.lint.safety.names import NamePattern
from torchstray.lint.safety.properties import Property
from torchstray.lint.safety.verdict import Safety, Unsafe
from torchstray.lint.strays import StaticStray

_POSITIONAL_NAMES = {
    **dict.fromkeys(
        ("Normal", "Laplace", "Cauchy", "LogNormal", "Gumbel", "AffineTransform"), ("loc", "scale")
    ),
    "MultivariateNormal": ("loc", "covariance"),
    "Uniform": ("low", "high"),
    **dict.fromkeys(("Categorical", "Bernoulli", "OneHotCategorical"), ("probs",)),
}
_DECIMAL = re.compile(r"-?\d+\.?\d*(?:e-?\d+)?")
_NEVER_TENSORS = ("validate_args", "reinterpreted_batch_ndims", "event_dim", "cache_size", "total_count")
_KEEP_VIEWS = ("Normal", "Laplace", "Cauchy", "Uniform", "AffineTransform")
"""They see a later change to an argument. Others keep a result of it, such as a Cholesky factor."""


def as_buffers_and_property(stray: StaticStray, trace: Trace) -> Fix:
    require_own_name(stray)
    store, name = stray.store, stray.slot.name
    require(
        stray.is_direct and len(stray.slot.stores) == 1 and not store.branch and store.entry == "__init__"
    )
    require(not any(data.grad in (Grad.DERIVED, Grad.DEMOTED) for data in stray.tensors))
    assignment_of(store, name)
    rewrite = Rewrite(store.file)
    splitter = _Splitter(stray, trace, rewrite)
    expression = splitter.split(store.statement)
    rewrite.add_methods(store, f"@property\ndef {name}(self):\n\treturn {expression}")
    return rewrite.fix(seen_risk(stray) or splitter.safety())


class _Splitter:
    """Splits an expression into what the constructor keeps, and what a property builds from that."""

    def __init__(self, stray: StaticStray, trace: Trace, rewrite: Rewrite) -> None:
        self._stray, self._trace, self._rewrite = stray, trace, rewrite
        self._block = block_around(stray.store)
        self._names: set[str] = set()
        self._kept: list[str] = []
        self._calls: list[Span] = []
        self._tensors: list[Span] = []
        self._numbers: list[Span] = []
        self._registered: list[str] = []
        self._risk: Unsafe | None = None

    def safety(self) -> Safety:
        store = self._stray.store
        rebuilt = Property(
            attribute_of(self._stray, [store]),
            (self._rewrite.span(store.statement),),
            new_names=tuple(map(NamePattern, sorted(self._names))),
            sources=tuple(map(NamePattern, self._registered)),
        )
        return self._risk or CanRebuildDistribution(
            rebuilt, tuple(self._calls), tuple(self._tensors), tuple(self._numbers)
        )

    def split(self, statement: ast.stmt) -> str:
        """Put buffers in place of an assignment, and give its right side in terms of them."""
        rewrite, outer, self._kept = self._rewrite, self._kept, []
        value = getattr(statement, "value", None)
        if value is None or "#" in rewrite.source.segment(statement):
            raise NoSureEditError
        expression = self._distribution(value)
        if self._kept:
            rewrite.replace(statement, f"\n{rewrite.indent_of(statement)}".join(self._kept))
        else:
            require(statement is not self._block[0])
            rewrite.remove(statement)
        self._kept = outer
        return expression

    def _definition(self, name: str) -> ast.stmt:
        """The one assignment to a local that is read only once."""
        mentions = [
            node for each in self._block for node in ast.walk(each) if getattr(node, "id", "") == name
        ]
        for statement in self._block:
            if len(mentions) == 2 and getattr(statement, "targets", None) == mentions[:1]:
                return statement
        raise NoSureEditError

    def _distribution(self, node: ast.expr) -> str:
        if isinstance(node, ast.Name):
            return self.split(self._definition(node.id))
        if not isinstance(node, ast.Call) or node not in self._trace.distributions:
            raise NoSureEditError
        given: Arguments = self._trace.distributions[node]
        require(not given.open and len(given.positional) == len(node.args) and self._is_global(node.func))
        callee = ast.unparse(node.func)
        kind = callee.rpartition(".")[2]
        labels = _POSITIONAL_NAMES.get(kind, ())
        self._calls.append(self._rewrite.span(node))
        if any(keyword.arg == "cache_size" for keyword in node.keywords):
            self._risk = Unsafe("a transform that is built at each use loses its cache")
        # A number goes to the device of a tensor beside it, and keeps its precision if it stays a number.
        has_tensor = kind == "AffineTransform" or any(type(each) is Data for each in given.values())
        parts = []
        for index, (each, value) in enumerate(zip(node.args, given.positional, strict=True)):
            label = labels[index] if index < len(labels) else f"arg{index}"
            parts.append(
                self._argument(each, value, "event_dim" if kind == "Independent" else label, kind, has_tensor)
            )
        for keyword in node.keywords:
            require(keyword.arg)
            label = keyword.arg or ""
            parts.append(
                f"{label}={self._argument(keyword.value, given.named[label], label, kind, has_tensor)}"
            )
        return f"{callee}({', '.join(parts)})"

    def _argument(self, node: ast.expr, value: Value, label: str, kind: str, has_tensor: bool) -> str:
        text = self._rewrite.source.segment(node)
        if isinstance(node, ast.List) and all(isinstance(each, ast.Call) for each in node.elts):
            return f"[{', '.join(map(self._distribution, node.elts))}]"
        if node in self._trace.distributions or getattr(value, "distribution", False):
            return self._distribution(node)
        if is_number(value) and label not in _NEVER_TENSORS:
            if has_tensor and _DECIMAL.fullmatch(text):
                return text
            if has_tensor:
                return self._keep_number(label, text, node)
            self._numbers.append(self._rewrite.span(node))
            number = repr(float(text)) if _DECIMAL.fullmatch(text) else f"float({text})"
            return self._keep(label, f"{self._rewrite.spell('torch.tensor')}({number})")
        if isinstance(node, ast.Constant):
            return text
        if type(value) is not Data or not value.tensor or value.mixed:
            raise NoSureEditError
        if value.storage and value.storage.role:
            require(text.startswith("self.") and isinstance(node, ast.Attribute))
            if value.storage.role is not MemberKind.BUFFER or kind not in _KEEP_VIEWS:
                self._risk = Unsafe(f"built at each use, it follows and checks each change to `{text}`")
            self._registered += text.split(".")[1:]
            return text
        require(not value.grad)
        self._tensors.append(self._rewrite.span(node))
        return self._keep(label, text)

    def _keep(self, label: str, tensor: str) -> str:
        name = self._new_name(label)
        self._kept.append(f'self.register_buffer("{name}", {tensor}, persistent=False)')
        return f"self.{name}"

    def _keep_number(self, label: str, text: str, node: ast.expr) -> str:
        name = self._new_name(label)
        self._numbers.append(self._rewrite.span(node))
        self._kept.append(f"self.{name} = {text}")
        return f"self.{name}"

    def _new_name(self, label: str) -> str:
        name = f"{self._stray.slot.name}_{label}"
        name += str(len(self._names)) if name in self._names else ""
        require(self._stray.instance and name not in self._stray.instance.slots)
        self._names.add(name)
        return name

    def _is_global(self, node: ast.expr) -> bool:
        return ast.unparse(node).partition(".")[0] in self._rewrite.file.bindings
