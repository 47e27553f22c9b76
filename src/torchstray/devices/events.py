"""What a simulated device tells those who watch it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

import torch
from torch import Tensor

from torchstray.compat.frames import Stack
from torchstray.report.finding import Location


@dataclass(frozen=True)
class Operand:
    tensor: Tensor
    device: torch.device


@dataclass(frozen=True)
class Mismatch:
    """A call that the real device refuses, because of where its operands are."""

    error: Exception
    """What the real device raises. An observer may add a note to it."""
    operation: str
    operands: tuple[Operand, ...]
    """The tensors that the caller passed, not those made inside the call."""
    misplaced: tuple[Operand, ...]
    """The operands that the refusal is about. A 0-dim scalar or an index that may stay is not among them."""
    device: torch.device
    """Where the call would have run, and where its result is if the simulation carries on."""


@dataclass(frozen=True)
class CollectiveMismatch(Mismatch):
    """A collective that NCCL refuses. `device` is the rank's own GPU."""

    rank: int
    rival: int | None = None
    """Another rank that uses the same GPU."""


class Cause(StrEnum):
    """Why a device refuses a call whose operands are all on it."""

    DTYPE = auto()
    """It has no kernel for the dtype of the operands."""
    MIXED_DTYPES = auto()
    FLOAT64 = auto()
    """It cannot hold float64 at all."""
    NO_KERNEL = auto()
    """It has no kernel for the operator at all."""
    ARGUMENT = auto()
    """Any other limit. The error says which."""
    NONDETERMINISTIC = auto()
    UNSAFE_TO_AUTOCAST = auto()
    SCALED_16_BITS = auto()
    """A `GradScaler` meets 16-bit gradients. The operands are their parameters."""
    OVERFLOW = auto()
    ATTENTION_KERNEL = auto()
    """No kernel that `sdpa_kernel` allows takes the operands."""
    NOT_CONTIGUOUS = auto()
    VIEW = auto()
    """The device lays a result out differently from the CPU, so that a `view` of it fails."""
    EVAL_MODE = auto()
    SECOND_DERIVATIVE = auto()
    PINNED = auto()
    COLLECTIVE = auto()
    TYPE_NAME = auto()
    """`Tensor.type` is given the name of a type that the device does not have."""


@dataclass(frozen=True)
class RefusedCall:
    """A call that the real device refuses although all its operands are on it."""

    error: Exception
    """What the real device raises. An observer may add a note to it."""
    cause: Cause
    operation: str
    operands: Sequence[Tensor]
    """Those that the refusal is about. In backward there may be none."""
    device: torch.device
    reason: str = ""
    """What the error does not say, as whole sentences."""
    overflow: tuple[float, torch.dtype] | None = None
    """A number, and the dtype that it does not fit in."""
    results: int = 1
    """How many results the operator has."""
    in_backward: bool = False
    forward: Stack | None = None
    """In backward: the stack of the call that is being differentiated, if it is known."""


@dataclass(frozen=True)
class TraceMismatch(Mismatch):
    """A trace that makes a tensor on the device where it was traced, and is run on `device`."""

    traced_on: torch.device
    traced_at: Location | None
    """None for a trace from a file."""
    made_at: tuple[Location, ...]
    """The stack that made the tensor, innermost first."""
    is_module: bool


@dataclass(frozen=True)
class Failure:
    """An error that the program is about to get from a call, for whatever reason."""

    error: Exception
    """An observer may add a note to it."""
    operands: Sequence[Tensor] = ()


@dataclass(frozen=True)
class Transfer:
    """A copy from one device to another, by `to`, `cuda`, `copy_` or the like."""

    source: Operand
    result: Operand


@dataclass(frozen=True)
class OutOfMemory:
    """An allocation that the card has no room for."""

    error: Exception
    """What the real device raises. An observer may raise it, where the simulation would carry on."""
    device: torch.device
    size: int


@dataclass(eq=False)
class Loop:
    """One execution of a loop that may be cut short."""

    location: Location | None
    total: int | None
    """How many iterations the real job has, if that is known."""
    is_cut: bool = False
    wants_more: bool = False
    """Set by an observer that would know better after more iterations."""
    is_search: bool = False
    """Set for a loop that tries batch sizes. If it were cut, the job would go on with a wrong one."""


class Observer:
    """Override what you need. Each method is called on the program's own stack, inside the call that it is
    about, with the simulation's function mode off: read devices with `tags.device_of`.

    Events hold the user's tensors, so an observer must not keep one.
    """

    def on_mismatch(self, mismatch: Mismatch) -> None:
        """Called before the error is raised, or before the simulation carries on."""

    def on_refused_call(self, refused: RefusedCall) -> None:
        """Called before the error is raised, or before the simulation carries on."""

    def on_transfer(self, transfer: Transfer) -> None:
        """Called after the copy."""

    def on_failure(self, failure: Failure) -> None:
        """Called while the error is on its way to the program."""

    def on_overwrite(self, target: Tensor) -> None:
        """Called after `copy_` wrote into a tensor, from whatever device."""

    def on_host_result(self, operation: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Called after a call made new storage on the CPU. A factory has no inputs; a view is not new."""

    def on_out_of_memory(self, event: OutOfMemory) -> None:
        """Called before the error is raised, or before the simulation carries on."""

    def on_iteration(self, loop: Loop) -> None:
        """Called after each iteration that ran."""

    def on_loop_end(self, loop: Loop) -> None:
        """Called when the loop is left, while its frame is on the stack."""

    def on_differentiate(self, inputs: Sequence[Tensor]) -> None:
        """Called before `autograd.grad` takes gradients with respect to `inputs`."""

    def on_missing_gradient(self, tensor: Tensor) -> None:
        """Called when the program reads `.grad` of a tensor that is no leaf, and gets None."""

    def on_backward(self, roots: Sequence[Tensor]) -> None:
        """Called before `backward` runs from `roots`. Not for `autograd.grad`, which fills no `.grad`."""
