"""Naming the setting that put a tensor where it is: `map_location`, `pin_memory=True`, a default device."""

import ast
import copy
from dataclasses import replace

import torch

from torchstray.analysis.source import binding_of, calls_in, calls_to, names_read_at, statement_at
from torchstray.analysis.stack import is_installed, is_loading_data
from torchstray.diagnose.blame.calls import attributes_read
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.findings import format_location
from torchstray.report.finding import Finding, Location
from torchstray.rules import Rule, remedies
from torchstray.state.tags import site_of

_DEFAULTS = ("set_default_device", "set_default_tensor_type")
_REPLICAS = (
    "DataParallel runs a copy of the model on each GPU, and gives each only the parameters and buffers."
)


def with_setting(context: MismatchContext, finding: Finding) -> Finding:
    """The finding, with a sentence on the setting behind it if there is one."""
    sentence = _map_location(context) or _default_device(context) or _data_parallel(context)
    return replace(finding, detail=f"{finding.detail} {sentence}".lstrip()) if sentence else finding


def _map_location(context: MismatchContext) -> str | None:
    for site in (site_of(operand.tensor) for operand in context.mismatch.misplaced):
        for call in calls_in(statement_at(site)):
            if setting := _keyword(call, "map_location"):
                where = format_location(site)
                return (
                    f"`{ast.unparse(setting)}` at {where} puts every tensor of the file on {context.source}."
                )
    return None


def _default_device(context: MismatchContext) -> str | None:
    if context.source.type == "cpu" and context.mismatch.misplaced:
        return None
    for location, call in (found for file in _own_files(context) for found in calls_to(_DEFAULTS, file)):
        if call.args and "cpu" not in (given := ast.unparse(call.args[0])) and "torch.Float" not in given:
            return f"`{ast.unparse(call)}` at {format_location(location)} puts new tensors on the device."
    return None


def _data_parallel(context: MismatchContext) -> str | None:
    is_replica = any(vars(module).get("_is_replica") for module in context.running_modules)
    return _REPLICAS if is_replica else None


def blame_pinning(context: MismatchContext) -> Finding | None:
    """Blame a DataLoader that pins batches which are on the device already."""
    if context.mismatch.operation != "pin_memory" or not is_loading_data(context.stack):
        return None
    location, call = _loader_call(context, "pin_memory")
    moved_at = format_location(site_of(context.mismatch.misplaced[0].tensor))
    return context.error(
        location,
        rule=Rule.DEVICE_MISMATCH,
        message=f"`pin_memory=True` needs batches on the CPU, and this loader's are on {context.source}",
        detail=f"They are put there at {moved_at}. Only CPU memory can be pinned, to speed up a later move.",
        help=_with_keyword(location, call, "pin_memory", "False"),
    )


def blame_generator(context: MismatchContext) -> Finding:
    """Blame a generator that is for another device than the tensor that it is asked to fill."""
    found = attributes_read(context, context.used_at, lambda value: isinstance(value, torch.Generator))
    path, origin = next(((context.path_of(module, name), at) for module, name, at in found), (None, None))
    subject = f"the generator `{path}`" if path else "a generator"
    remedy = f"torch.Generator({context.device_code(origin)})  # or draw on its device, and move the result"
    if is_loading_data(context.stack) and context.target.type != "cpu":
        origin, call = _loader_call(context, "shuffle")
        subject = "the generator with which this loader shuffles"
        remedy = _with_keyword(origin, call, "generator", f"torch.Generator({context.device_code(origin)})")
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


def _loader_call(context: MismatchContext, option: str) -> tuple[Location | None, ast.Call | None]:
    """The call that switches a loader's option on. Of several, one that the failing line reads from."""
    here = context.used_at
    bound = [binding_of(name, here) for name in names_read_at(here)] if here else []
    nearest = [statement_at(line) for line in (here, *bound)]
    found = [
        (location, call)
        for file in _own_files(context)
        for location, call in calls_to(("DataLoader", "dict"), file)
        if (setting := _keyword(call, option)) and getattr(setting.value, "value", True) is not False
    ]
    found.sort(key=lambda each: statement_at(each[0]) not in nearest)
    return found[0] if found else (None, None)


def _with_keyword(location: Location | None, call: ast.Call | None, name: str, value: str) -> str:
    if call is None or (statement := statement_at(location)) is None:
        return f"DataLoader(..., {name}={value})"
    changed = copy.copy(call)
    changed.keywords = [
        *(each for each in call.keywords if each.arg != name),
        ast.keyword(name, ast.Name(value)),
    ]
    return remedies.edited(statement, call, ast.unparse(changed))


def _keyword(call: ast.Call, name: str) -> ast.keyword | None:
    return next((keyword for keyword in call.keywords if keyword.arg == name), None)


def _own_files(context: MismatchContext) -> list[str]:
    """The user's files that have a part in the call, or that made its operands."""
    sites = filter(None, (site_of(operand.tensor) for operand in context.mismatch.misplaced))
    files = [*(frame.f_code.co_filename for frame in context.stack), *(site.file for site in sites)]
    return [file for file in dict.fromkeys(files) if not is_installed(file)]
