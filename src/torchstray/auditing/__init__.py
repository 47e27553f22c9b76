"""`torchstray.audit`: what a move would do to one model, which is left exactly as it was."""

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchstray.analysis.model_index import ModelIndex
from torchstray.auditing.outside import shared_with_caller
from torchstray.auditing.request import Request
from torchstray.auditing.static_audit import static_audit
from torchstray.auditing.tree import model_tree
from torchstray.auditing.trial_run import audit_with_inputs
from torchstray.compat.frames import frame_beyond_ours
from torchstray.compat.storage import disable_torch_function
from torchstray.diagnose.findings import FindingSet
from torchstray.report.ignoring import without_ignored
from torchstray.report.report import Report
from torchstray.report.wording import counted
from torchstray.state.arguments import Inputs


def audit(
    model: nn.Module,
    args: Sequence[Any] | Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    device: str | torch.device = "cuda",
    dtype: torch.dtype | None = None,
) -> Report:
    """Report what `model.to(device, dtype)` would leave behind or split.

    Without inputs this reads the model's structure, and copies no data. With `args` or `kwargs` it runs
    the move, a call and a backward pass on a simulated device, and grades each stray by what happened.
    `args=()` calls the model with no arguments. Raises `ValueError` if that call fails on the CPU too.

    >>> model = nn.Linear(2, 2)
    >>> model.mask = torch.ones(2)
    >>> [(str(finding.rule), finding.path) for finding in torchstray.audit(model).findings]
    [('unregistered-tensor', 'mask')]
    """
    request = Request.checked(model, Inputs.checked(args, kwargs), optimizer, device, dtype)
    return report_on(request, frame_beyond_ours())


def report_on(request: Request, caller: FrameType | None = None) -> Report:
    """The variables of `caller` are searched for what shares memory with the model."""
    with disable_torch_function():
        index = ModelIndex(request.model)
        request = request.aimed_at(index)
        obstacle = request.obstacle_to_trial(index)
    if request.inputs is None or obstacle:
        outcome, written = static_audit(request, index), set[str]()
    else:
        outcome, written = audit_with_inputs(request)
    with disable_torch_function():
        shared = list(shared_with_caller(request, index, caller, written)) if caller else []
    findings = tuple(FindingSet([*outcome.findings, *shared]))
    sizes = f"{counted(len(index.modules), 'module')} and {counted(len(index.tensors), 'tensor')}"
    summary = f"Audited {sizes} of {index.name} for {request.destination}. {outcome.summary}"
    caveats = dict.fromkeys(filter(None, [*request.caveats, obstacle, *outcome.caveats]))
    return without_ignored(Report(findings, summary, tuple(caveats), model_tree(index, findings)))
