"""A `torch.distributions` object or transform that holds tensors."""

import ast
import re
from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, Fix
from torchstray.lint.fixes.buffers import block_around, buffer_risk, require_own_name
from torchstray.lint.fixes.rewrite import NoSureEditError, Rewrite, assignment_of, require
from torchstray.lint.flow.frame import Arguments
from torchstray.lint.flow.trace import Trace
from torchstray.lint.flow.values import Data, Grad, Value, is_number
from torchstray.lint.harm import PROVED
from torchstray.lint.rules.context import RuleContext, attempt, blame
from torchstray.lint.strays import StaticStray, StrayKind
from torchstray.rules import Rule, wording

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


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for stray in context.of(StrayKind.DISTRIBUTION):
        if stray.mover or stray.is_carried:
            continue
        harm, detail = context.harm(stray), Rule.UNREGISTERED_DISTRIBUTION.explanation
        if any(data.grad is Grad.DERIVED for data in stray.tensors) and stray.slot.readers:
            harm = PROVED.at(harm.site)
            detail += " " + wording.DERIVED.format(source="a parameter")
        yield blame(
            Rule.UNREGISTERED_DISTRIBUTION,
            stray,
            harm,
            f"the tensors inside `{stray.name}` stay behind when {stray.owner or 'the model'} moves",
            detail=detail,
            fix=attempt(_as_property, stray, context.trace),
        )


def _as_property(stray: StaticStray, trace: Trace) -> Fix:
    require_own_name(stray)
    store, name = stray.store, stray.slot.name
    require(
        stray.is_direct and len(stray.slot.stores) == 1 and not store.branch and store.entry == "__init__"
    )
    require(not any(data.grad in (Grad.DERIVED, Grad.DEMOTED) for data in stray.tensors))
    assignment_of(store, name)
    rewrite = Rewrite(store.file)
    expression = _Splitter(stray, trace, rewrite).split(store.statement)
    rewrite.add_methods(store, f"@property\ndef {name}(self):\n\treturn {expression}")
    return rewrite.fix(buffer_risk(stray))


class _Splitter:
    """Splits an expression into what the constructor keeps, and what a property builds from that."""

    def __init__(self, stray: StaticStray, trace: Trace, rewrite: Rewrite) -> None:
        self._holding, self._trace, self._rewrite = stray, trace, rewrite
        self._block = block_around(stray.store)
        self._names: set[str] = set()
        self._kept: list[str] = []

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
        parts = []
        for index, (each, value) in enumerate(zip(node.args, given.positional, strict=True)):
            label = labels[index] if index < len(labels) else f"arg{index}"
            parts.append(self._argument(each, value, "event_dim" if kind == "Independent" else label))
        for keyword in node.keywords:
            require(keyword.arg)
            label = keyword.arg or ""
            parts.append(f"{label}={self._argument(keyword.value, given.named[label], label)}")
        return f"{callee}({', '.join(parts)})"

    def _argument(self, node: ast.expr, value: Value, label: str) -> str:
        text = self._rewrite.source.segment(node)
        if isinstance(node, ast.List) and all(isinstance(each, ast.Call) for each in node.elts):
            return f"[{', '.join(map(self._distribution, node.elts))}]"
        if node in self._trace.distributions or getattr(value, "distribution", False):
            return self._distribution(node)
        if is_number(value) and label not in _NEVER_TENSORS:
            number = repr(float(text)) if _DECIMAL.fullmatch(text) else f"float({text})"
            return self._keep(label, f"{self._rewrite.spell('torch.tensor')}({number})")
        if isinstance(node, ast.Constant):
            return text
        if type(value) is not Data or not value.tensor or value.mixed:
            raise NoSureEditError
        if value.storage and value.storage.role:
            require(text.startswith("self.") and isinstance(node, ast.Attribute))
            return text
        require(not value.grad)
        return self._keep(label, text)

    def _keep(self, label: str, tensor: str) -> str:
        name = f"{self._holding.slot.name}_{label}"
        name += str(len(self._names)) if name in self._names else ""
        require(self._holding.instance and name not in self._holding.instance.slots)
        self._names.add(name)
        self._kept.append(f'self.register_buffer("{name}", {tensor}, persistent=False)')
        return f"self.{name}"

    def _is_global(self, node: ast.expr) -> bool:
        return ast.unparse(node).partition(".")[0] in self._rewrite.file.bindings
