"""Blaming a random generator that is for another device."""

import ast

import torch

from torchstray.analysis.source import binding_of, calls_in, only_global_binding, statement_at
from torchstray.analysis.stack import is_loading_data
from torchstray.diagnose.blame.attributes import attributes_read
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.blame.settings import with_setting
from torchstray.diagnose.keywords import keyword_of, loader_call, with_keyword_at
from torchstray.report.finding import Finding, Location
from torchstray.rules import Rule, remedies


def blame_generator(context: MismatchContext) -> Finding:
    """Blame a generator that is for another device than the tensor that it is asked to fill."""
    found = attributes_read(context, context.used_at, lambda value: isinstance(value, torch.Generator))
    path, origin = next(((context.path_of(module, name), at) for module, name, at in found), (None, None))
    subject, call = f"the generator `{path}`" if path else "a generator", context.running_call
    origin = origin or _generator_binding(context.used_at, call) or context.used_at
    made = [each for each in calls_in(statement_at(origin)) if remedies.called_name(each) == "Generator"]
    generator = f"torch.Generator({context.device_code(origin)})"
    if made and not path and (statement := statement_at(origin)):
        remedy = remedies.edited(statement, made[0], generator)
    elif not is_loading_data(context.stack) or context.target.type == "cpu":
        remedy = f"{generator}  # or draw on its device, and move the result"
    elif call and remedies.called_name(call) == "random_split":
        remedy = with_keyword_at(origin, call, "generator", generator)
    else:
        origin, call = loader_call(context.stack, "shuffle")
        subject = "the generator with which this loader shuffles"
        remedy = with_keyword_at(origin, call, "generator", f"torch.Generator({context.device_code(origin)})")
    finding = context.error(
        origin,
        rule=Rule.DEVICE_MISMATCH,
        message=f"{subject} is for another device, "
        f"and `{context.mismatch.operation}` draws on {context.target}",
        path=path,
        detail="A generator draws only on the device that it was made for, and no move changes that.",
        help=remedy,
    )
    return with_setting(context, finding)


def _generator_binding(here: Location | None, call: ast.Call | None) -> Location | None:
    """The line that assigns the variable in `generator=variable`."""
    setting = keyword_of(call, "generator") if call else None
    if here is None or setting is None or not isinstance(setting.value, ast.Name):
        return None
    return binding_of(setting.value.id, here) or only_global_binding(setting.value.id, here)
