"""Two registered tensors over one storage, which a move copies separately."""

import ast
import re
from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, diagnose
from torchstray.lint.flow.contents import family
from torchstray.lint.flow.trace import Site, Slot, Tie
from torchstray.lint.flow.values import Instance, Layer, MemberKind
from torchstray.lint.project import File
from torchstray.lint.rules.context import RuleContext
from torchstray.report.finding import Severity
from torchstray.rules import Rule, remedies, wording

_SAME_DATA = re.compile(r"^self\.|\.data\b|\.detach\(\)")
_VIEW = re.compile(r"(\.\w+\(.*|\.T|\[[^]]*])$")


def check(context: RuleContext) -> Iterator[Diagnostic]:
    if context.is_for_xla:
        yield from _split_by_xla(context.trace.file)
    for tie in context.trace.ties:
        original, owner = tie.original.storage, tie.receiver
        if original is None or type(owner) is not Instance or not _both_are_kept(tie, owner):
            continue
        trainable = original.role is MemberKind.PARAMETER
        if not trainable and not original.written:
            continue  # Two copies of a constant are still equal.
        yield diagnose(
            Rule.SPLIT_TIE,
            Severity.ERROR if trainable else Severity.WARNING,
            tie.site,
            f"this shares a {'parameter' if trainable else 'buffer'}'s memory, but only until a move",
            detail=None if trainable else wording.SPLIT_BUFFERS,
            help=_tied_again(tie.site.node),
            path=f"{owner.cls.name}.{tie.copy.name}" if type(tie.copy) is Slot else None,
        )


def _split_by_xla(file: File) -> Iterator[Diagnostic]:
    """One Parameter in two layers, unless other code than a constructor ties weights too."""
    constructors = (node for node in ast.walk(file.tree) if getattr(node, "name", None) == "__init__")
    early = [tie for constructor in constructors for tie in _weight_ties(constructor)]
    for tie in early if len(early) == len(_weight_ties(file.tree)) else ():
        yield diagnose(
            Rule.SPLIT_TIE,
            Severity.WARNING,
            Site(file, tie),
            "these layers share a Parameter, but only until a move to XLA",
            help=_tied_again(tie),
        )


def _tied_again(tie: ast.AST) -> str:
    """From the statement that makes the tie."""
    match tie:
        case ast.Assign([target], value):
            follower = ast.unparse(target)
        case ast.Expr(ast.Call(args=[ast.Constant(str(name)), value, *_])):
            follower = name
        case _:
            return remedies.tie_again("model.second", "model.first")
    if isinstance(value, ast.Call) and value.args and remedies.called_name(value) in ("Parameter", "Buffer"):
        value = value.args[0]
    follower, source = (_SAME_DATA.sub("", end) for end in (follower, ast.unparse(value)))
    whole = _VIEW.sub("", source)
    if whole != source:
        return remedies.view_at_use(follower, f"model.{whole}")
    return remedies.tie_again(f"model.{follower}", f"model.{source}")


def _weight_ties(scope: ast.AST) -> list[ast.Assign]:
    return [
        node
        for node in ast.walk(scope)
        if isinstance(node, ast.Assign)
        and all(
            isinstance(end, ast.Attribute) and end.attr == "weight" for end in (node.targets[0], node.value)
        )
        and len({ast.unparse(end).partition(".")[0] for end in (node.targets[0], node.value)}) == 1
    ]


def _both_are_kept(tie: Tie, owner: Instance) -> bool:
    """Taking over the weights of a layer that is then dropped or replaced ties nothing."""
    original = tie.original.storage
    if original is None or (type(tie.copy) is Layer and not tie.copy.registered):
        return False
    kept = [store for slot in owner.slots.values() for store in slot.lasting() if store.role]
    if original.layer:
        layer = original.layer.whole or original.layer
        return any(type(store.value) is Layer and layer in family(store.value) for store in kept)
    return original.store in kept
