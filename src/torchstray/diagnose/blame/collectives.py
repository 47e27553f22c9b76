"""Blaming a tensor that a rank gave to NCCL on the wrong device."""

from collections.abc import Iterator

from torchstray.analysis.source import names_read_at
from torchstray.analysis.stack import is_installed, location_of, user_frame, variables_of
from torchstray.devices.events import CollectiveMismatch
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.report.finding import Finding, Location
from torchstray.rules import Rule
from torchstray.state.tags import site_of

_OWN_GPU = 'torch.cuda.set_device(local_rank)  # first of all; from then on, "cuda" is this rank\'s own GPU'


def blame_shared_gpu(context: MismatchContext) -> Iterator[Finding]:
    """Blame the choice of a rank's GPU, whatever holds the tensor."""
    mismatch = context.mismatch
    if not isinstance(mismatch, CollectiveMismatch) or context.source.type == "cpu":
        return
    if mismatch.rival is None:
        message = (
            f"rank {mismatch.rank} is bound to {context.target}, but gives NCCL a tensor on {context.source}"
        )
    else:
        first, second = sorted((mismatch.rank, mismatch.rival))
        message = f"ranks {first} and {second} both give NCCL a tensor on {context.source}"
    context.close_all()
    yield context.error(
        _origin(context),
        rule=Rule.DEVICE_MISMATCH,
        message=message,
        detail='NCCL needs one GPU for each rank, and "cuda" means cuda:0 in every process until it is set.',
        help=_OWN_GPU,
    )


def blame_host_tensor(context: MismatchContext) -> Iterator[Finding]:
    """Blame a CPU tensor that no model holds, such as a metric that was made for the collective."""
    if not isinstance(context.mismatch, CollectiveMismatch):
        return
    name = _variable(context)
    context.close_all()
    yield context.error(
        _origin(context),
        rule=Rule.DEVICE_MISMATCH,
        message=f"{f'`{name}`' if name else 'a tensor'} is on cpu, and NCCL takes only tensors on a GPU",
        path=name,
        detail='To send CPU tensors as well, give `init_process_group` the backend "cpu:gloo,cuda:nccl".',
        help=f"{name or 'tensor'} = {name or 'tensor'}.to(device)",
    )


def _origin(context: MismatchContext) -> Location | None:
    site = site_of(context.mismatch.misplaced[0].tensor)
    return site if site and not is_installed(site.file) else context.used_at


def _variable(context: MismatchContext) -> str | None:
    tensor = context.mismatch.misplaced[0].tensor
    if (frame := user_frame(context.stack)) is None:
        return None
    variables = variables_of(frame)
    return next((name for name in names_read_at(location_of(frame)) if variables.get(name) is tensor), None)
