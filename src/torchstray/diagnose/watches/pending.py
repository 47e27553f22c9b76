"""Findings about untrained weights, which later events can prove wrong."""

from collections.abc import Collection, Hashable, Iterable, Sequence

import torch
from torch import Tensor

from torchstray.compat.kernels import unseen_by_dispatch_modes
from torchstray.compat.storage import disable_torch_function
from torchstray.diagnose.findings import cause_of
from torchstray.report.finding import Finding
from torchstray.state.values import has_real_values, hollow_of

_MOST_WATCHED = 4


class PendingFindings:
    """A weight is cleared when an optimizer takes it, or when it changes: then it is updated by hand."""

    def __init__(self) -> None:
        self._open: dict[Hashable, tuple[Finding, dict[tuple[int, torch.Size], Hashable]]] = {}
        self._cleared: set[Hashable] = set()

    def add(self, finding: Finding, weights: Sequence[Tensor]) -> None:
        key = _key(finding)
        if key not in self._cleared and key not in self._open:
            self._open[key] = (
                finding,
                {_identity(each): _fingerprint(each) for each in weights[:_MOST_WATCHED]},
            )

    def withdraw(self, finding: Finding) -> None:
        self._open.pop(_key(finding), None)

    def review(self, tensors: Iterable[Tensor], held: Collection[int]) -> None:
        """Look again at the watched weights that are among `tensors`."""
        if not self._open:
            return
        alive = {id(tensor): tensor for tensor in tensors}
        for key, (_, fingerprints) in list(self._open.items()):
            for (identity, shape), fingerprint in fingerprints.items():
                tensor = alive.get(identity)
                if tensor is None or _identity(tensor) != (identity, shape):
                    continue
                if identity in held or _fingerprint(tensor) != fingerprint:
                    self._cleared.add(key)
                    self._open.pop(key, None)

    def findings(self) -> list[Finding]:
        return [finding for finding, _ in self._open.values()]


def _key(finding: Finding) -> Hashable:
    return cause_of(finding), finding.rule, finding.severity


def _identity(tensor: Tensor) -> tuple[int, torch.Size]:
    """An id can be used again once its tensor is gone. A weak reference would stop `swap_tensors`."""
    with disable_torch_function():
        return id(tensor), tensor.shape


def _fingerprint(tensor: Tensor) -> Hashable:
    if hollow := hollow_of(tensor):
        return hollow.seed
    with disable_torch_function(), torch.no_grad():
        if (
            tensor.is_meta
            or tensor.layout != torch.strided
            or type(tensor) not in (Tensor, torch.nn.Parameter)
            # FSDP frees a weight's memory between its uses, and reading it then is a crash.
            or tensor.untyped_storage().nbytes() == 0
        ):
            return None
        # As text, so that a weight that is NaN equals itself.
        with unseen_by_dispatch_modes():
            return repr(tensor.detach().abs().cpu().sum(dtype=torch.float64).item()), has_real_values(tensor)
