"""A finding, with the statements that bear on it and the device that it is about."""

import ast
import re
from dataclasses import dataclass
from functools import cached_property

from torchstray.fixing.code import Code, Statement
from torchstray.fixing.edits.names import read_in, sets
from torchstray.fixing.facts import Facts, ValueKind
from torchstray.report.finding import Finding

_MOST_MENTIONS = 20


@dataclass(frozen=True)
class Fault:
    finding: Finding
    code: Code

    @cached_property
    def blamed(self) -> Statement | None:
        return self.code.statement_at(self.finding.location)

    @cached_property
    def use(self) -> Statement | None:
        return self.code.statement_at(self.finding.used_at) if self.finding.used_at else self.blamed

    @cached_property
    def name(self) -> str | None:
        """The last name in the finding's path: `masks` for `encoder.masks['causal']`."""
        names = re.findall(r"[^\W\d]\w*", re.sub(r"\[.*?]", "", self.finding.path or ""))
        return names[-1] if names else None

    @cached_property
    def mentions(self) -> list[Statement]:
        """The statements in the file of the use that name the same thing. A finding shows only one use."""
        if self.use is None or self.name is None:
            return []
        found = [
            each for each in self.code.statements(self.use.file) if any(map(self.names, each.expressions))
        ]
        return sorted(found, key=lambda each: each.function is not (self.use and self.use.function))[
            :_MOST_MENTIONS
        ]

    @cached_property
    def sources(self) -> dict[Statement, list[ast.expr]]:
        """Each statement that gives a value to a variable or an attribute that the use reads."""
        found: dict[Statement, list[ast.expr]] = {}
        if (use := self.use) is None:
            return found
        statements = [each for each in self.code.statements(use.file) if each.node is not use.node]
        for node in use.expressions:
            if isinstance(node, ast.Name | ast.Attribute):
                setters = [each for each in statements if sets(each.node, ast.unparse(node))]
                if source := _nearest(setters, use, node):
                    found.setdefault(source, []).append(node)
        return found

    @cached_property
    def origins(self) -> list[Statement]:
        """Where what is misplaced comes from. A loader's batches should move, and not all its data."""
        use, blamed = self.use, self.blamed
        traced = [
            source
            for source, nodes in self.sources.items()
            if use and any(self.is_misplaced(use.facts(node)) for node in nodes)
            if blamed is None or source.node is not blamed.node
        ]
        found = [each for each in (blamed, *traced) if each and not _runs_in_workers(each)]
        return sorted(found, key=lambda each: not _reads_a_loader(each))

    def names(self, node: ast.AST) -> bool:
        return self.name is not None and self.name == getattr(node, "attr", getattr(node, "id", None))

    @cached_property
    def device(self) -> str | None:
        """Where the tensors should be: beside the layers, or else on the higher of two GPUs.

        Tensors reach cuda:0 by accident, and another GPU only on purpose.
        """
        use = self.use
        layers = [node for node in use.expressions if use.is_always(node, ValueKind.MODULE)] if use else []
        of_layers = {device for node in layers if use for device in use.devices(node)}
        named = set(re.findall(r"\b[a-z]+:\d+", f"{self.finding.raises} {self.finding.message}"))
        on_the_line = use.all_devices if use else set()
        observed = (seen.variables or {} for seen in self.code.observations.values())
        in_scope = {d for each in observed for facts in each.values() for fact in facts for d in fact.devices}
        for devices in (of_layers, named, on_the_line, in_scope):
            if devices := devices - {"cpu", "meta"}:
                return max(devices, key=lambda name: (len(name), name))
        return None

    def is_misplaced(self, facts: Facts) -> bool:
        """Whether it was ever data on another device. A scalar works on the CPU."""
        return any(
            fact.devices - {self.device} and fact.kind is not ValueKind.DEVICE
            for fact in facts
            if not (fact.is_scalar and fact.devices == {"cpu"})
        )

    def is_placed(self, facts: Facts) -> bool:
        return any(fact.devices == {self.device} for fact in facts)


def _nearest(setters: list[Statement], use: Statement, node: ast.expr) -> Statement | None:
    """The last before the use in its own function, or else the first in its class or at the top level."""
    own = [each for each in setters if (each.node if _is_function(each) else each.function) is use.function]
    if earlier := [each for each in own if each.node.lineno < use.node.lineno]:
        return earlier[-1]
    if "self" in read_in(node):
        return next((each for each in setters if each.owner is use.owner), None)
    return next((each for each in setters if each.function is None and not _is_function(each)), None)


def _reads_a_loader(statement: Statement) -> bool:
    is_loader = (statement.is_always(node, ValueKind.LOADER) for node in statement.expressions)
    return isinstance(statement.node, ast.For) and any(is_loader)


def _runs_in_workers(statement: Statement) -> bool:
    """If not today, then as soon as the loader gets `num_workers`. A forked worker cannot use the GPU."""
    name = getattr(statement.function, "name", "")
    return name == "__getitem__" or "collate" in name


def _is_function(statement: Statement) -> bool:
    return isinstance(statement.node, ast.FunctionDef)
