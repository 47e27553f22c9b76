"""An optimizer that was built or loaded before its model moved, or whose layers were replaced since."""

from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, diagnose
from torchstray.lint.flow.trace import Step
from torchstray.lint.flow.values import Optimizer
from torchstray.lint.rules.context import RuleContext
from torchstray.report.finding import Severity
from torchstray.rules import Rule, remedies, wording


def check(context: RuleContext) -> Iterator[Diagnostic]:
    steps = context.trace.steps
    for index, step in enumerate(steps):
        optimizer = step.subject
        if step.verb == "optimize" and type(optimizer) is Optimizer:
            later = [
                each
                for each in steps[index + 1 :]
                if each.subject is optimizer or each.subject in optimizer.layers
            ]
            yield from _replaced(later)
            moved = any(each.verb == "to" and each.subject in optimizer.layers for each in steps[:index])
            if not moved:
                yield from _loaded_too_early(later, optimizer)
            if not moved and context.is_for_xla:
                yield from _built_too_early(step, later)


def _used_unchanged(steps: list[Step]) -> bool:
    """Whether the optimizer's next step comes before anything that could have mended it."""
    verbs = [step.verb for step in steps if type(step.subject) is Optimizer and step.verb != "zero_grad"]
    return verbs[:1] == ["step"]


def _replaced(steps: list[Step]) -> Iterator[Diagnostic]:
    for index, step in enumerate(steps):
        if step.verb == "replace" and _used_unchanged(steps[index:]):
            yield diagnose(
                Rule.STALE_OPTIMIZER,
                Severity.ERROR,
                step.site,
                "this layer is put into the model after the optimizer was built, so it never trains",
                help=remedies.REBUILD_OPTIMIZER,
            )


def _built_too_early(built: Step, steps: list[Step]) -> Iterator[Diagnostic]:
    if move := next((step for step in steps if step.verb == "to"), None):
        yield diagnose(
            Rule.STALE_OPTIMIZER,
            Severity.WARNING,
            built.site,
            "the optimizer is built before the model moves, so on XLA it never trains",
            detail=wording.MOVE_REPLACES_PARAMETERS,
            help=remedies.REBUILD_OPTIMIZER,
            used_at=move.site,
        )


def _loaded_too_early(steps: list[Step], optimizer: Optimizer) -> Iterator[Diagnostic]:
    move = next((index for index, step in enumerate(steps) if step.verb == "to"), 0)
    loads = [step for step in steps[:move] if step.subject is optimizer and step.verb == "load_state_dict"]
    if loads and _used_unchanged(steps[move:]):
        yield diagnose(
            Rule.STALE_OPTIMIZER,
            Severity.WARNING,
            loads[0].site,
            "the optimizer's state is loaded before the model moves, so it stays on the CPU",
            detail=wording.OPTIMIZER_STATE,
            help=remedies.RELOAD_OPTIMIZER,
            used_at=steps[move].site,
        )
