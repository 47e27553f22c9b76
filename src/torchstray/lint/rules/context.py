"""What every rule is given."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec

from torchstray.lint.diagnostic import Diagnostic, Fix, diagnose
from torchstray.lint.fixes.rewrite import NoSureEditError
from torchstray.lint.flow.trace import Trace
from torchstray.lint.flow.values import is_none
from torchstray.lint.harm import Harm, harm_of_stray
from torchstray.lint.remedies import remedy_for
from torchstray.lint.strays import StaticStray, StrayKind
from torchstray.rules import Rule

_Parameters = ParamSpec("_Parameters")


@dataclass(frozen=True)
class RuleContext:
    trace: Trace
    strays: list[StaticStray]

    @property
    def is_for_xla(self) -> bool:
        """Whether the file cannot run without torch_xla, on whose devices a move makes new Parameters."""
        imports = (
            node for node in self.trace.file.tree.body if isinstance(node, ast.Import | ast.ImportFrom)
        )
        return any(ast.unparse(node).split()[1].partition(".")[0] == "torch_xla" for node in imports)

    def harm(self, stray: StaticStray) -> Harm:
        return harm_of_stray(stray, self.trace)

    def of(self, *kinds: StrayKind) -> list[StaticStray]:
        return [stray for stray in self.strays if stray.kind in kinds]


def attempt(
    build: Callable[_Parameters, Fix], *args: _Parameters.args, **kwargs: _Parameters.kwargs
) -> Fix | None:
    try:
        return build(*args, **kwargs)
    except NoSureEditError:
        return None


def blame(
    rule: Rule,
    stray: StaticStray,
    harm: Harm,
    message: str,
    *,
    detail: str | None = None,
    fix: Fix | None = None,
) -> Diagnostic:
    """The diagnostic for a stray, on the line that stores it."""
    return diagnose(
        rule,
        harm.severity,
        stray.store.site,
        message,
        detail=detail,
        help=remedy_for(rule, stray),
        path=stray.path,
        used_at=harm.site,
        fix=fix,
        is_guess=harm.is_guess,
        other_causes=[
            store.site for store in stray.slot.stores if not store.role and not is_none(store.value)
        ],
        uses=harm.uses,
    )
