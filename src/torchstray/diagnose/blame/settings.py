"""Naming the setting that put a tensor where it is: `map_location`, `pin_memory=True`, a default device."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from torchstray.analysis.source import calls_in, calls_to, statement_at
from torchstray.analysis.spelling import device_code
from torchstray.analysis.stack import is_loading_data, user_frame, variables_of
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.findings import format_location
from torchstray.diagnose.keywords import keyword_of, loader_call, own_files, with_keyword_at
from torchstray.report.finding import Finding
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
            if setting := keyword_of(call, "map_location"):
                where = format_location(site)
                return (
                    f"`{ast.unparse(setting)}` at {where} puts every tensor of the file on {context.source}."
                )
    return None


def _default_device(context: MismatchContext) -> str | None:
    if context.source.type == "cpu" and context.mismatch.misplaced:
        return None
    files = own_files(context.stack, *(operand.tensor for operand in context.mismatch.misplaced))
    for location, call in (found for file in files for found in calls_to(_DEFAULTS, file)):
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
    location, call = loader_call(context.stack, "pin_memory", context.mismatch.misplaced[0].tensor)
    moved_at = format_location(site_of(context.mismatch.misplaced[0].tensor))
    return context.error(
        location,
        rule=Rule.DEVICE_MISMATCH,
        message=f"`pin_memory=True` needs batches on the CPU, and this loader's are on {context.source}",
        detail=f"They are put there at {moved_at}. Only CPU memory can be pinned, to speed up a later move.",
        help=with_keyword_at(location, call, "pin_memory", "False"),
    )


def blame_saved_gpu(context: MismatchContext) -> Iterator[Finding]:
    """Blame a `torch.load` that put a tensor back on the GPU from which it was saved."""
    given = context.original
    for operand in given.operands if context.source.type == context.target.type else ():
        site = site_of(operand.tensor)
        for call in calls_in(statement_at(site)):
            if (
                ast.unparse(call.func) == "torch.load"
                and not call.args[1:]
                and not keyword_of(call, "map_location")
            ):
                wanted = next(each for each in (context.target, context.source) if each != operand.device)
                context.close_all()
                yield context.error(
                    site,
                    rule=Rule.DEVICE_MISMATCH,
                    message=f"a tensor is loaded to {operand.device}, but meets tensors on {wanted}",
                    detail="Without `map_location`, each tensor returns to the GPU from which it was saved.",
                    help=with_keyword_at(
                        site, call, "map_location", device_code(wanted, site, context.stack)
                    ),
                )
                return


def blame_missing_argument(context: MismatchContext) -> Iterator[Finding]:
    """Blame a call of a library that would have moved the tensor, had it been given its `device`."""
    caller, call = user_frame(context.stack), context.running_call
    if caller is None or call is None or caller is context.stack[0]:
        return
    for frame in reversed(context.stack[: context.stack.index(caller)]):
        code = frame.f_code
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        is_called = code.co_name == remedies.called_name(call)
        if is_called and "device" in arguments and variables_of(frame).get("device") is None:
            context.close_all()
            yield context.error(
                context.used_at,
                rule=Rule.DEVICE_MISMATCH,
                message=f"`{code.co_name}` gets no `device`, so its tensors stay on {context.source}",
                help=with_keyword_at(context.used_at, call, "device", context.device_code(None)),
            )
            return
