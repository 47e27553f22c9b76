"""Making a new tensor on the device of one that is at hand."""

from contextlib import suppress

from torchstray.lint.codebase import Codebase
from torchstray.lint.diagnostic import Fix
from torchstray.lint.fixes.buffers import moved_with_another
from torchstray.lint.fixes.rewrite import Rewrite, require
from torchstray.lint.flow.trace import Factory, Use, UseKind
from torchstray.lint.safety.device_claims import CanTakeDevice, has_device
from torchstray.lint.safety.verdict import NotShownError, Unsafe


def on_model_device(factory: Factory, reference: str, uses: list[Use]) -> Fix:
    """`reference` is the nearest tensor. `uses` are those for which the call is reported."""
    keywords = {keyword.arg for keyword in factory.node.keywords}
    require(not keywords & {"device", "out", "pin_memory"})
    require(not any(use.kind is UseKind.NEEDS_CPU for use in factory.uses))
    require(reference)
    rewrite = Rewrite(factory.file)
    # A generator on the CPU cannot draw on another device, so that tensor is moved instead.
    if factory.takes_device and "generator" not in keywords:
        rewrite.add_argument(factory.node, f"device={reference}.device")
    else:
        require("requires_grad" not in keywords)
        end = rewrite.source.end(factory.node)
        rewrite.splice(end, end, f".to({reference}.device)")
    if not any(use.kind in (UseKind.MIXED, UseKind.STORED) for use in uses):
        return rewrite.fix(Unsafe("the code that gets this tensor may expect it on the CPU"))
    return rewrite.fix(
        moved_with_another(factory.uses) or CanTakeDevice(rewrite.span(factory.node), reference)
    )


def nearest_tensor(factory: Factory) -> str:
    """The nearest tensor on the model's device: one that the file shows to be a tensor, if there is one."""
    neighbours = [
        (text, data)
        for text, data in factory.neighbours
        if not (data.optional or data.mixed or data.distribution)
    ]
    code = Codebase.of_one(factory.file)
    code.adopt(factory.file, factory.node)
    for text, _ in neighbours:
        with suppress(NotShownError):
            if has_device(code, text, factory.node):
                return text
    return next((text for text, data in neighbours if data.tensor), "")
