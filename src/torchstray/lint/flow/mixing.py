"""Computing with several operands: where the result is, and which of them met another device."""

from dataclasses import replace

from torchstray.lint.files.source import Positioned
from torchstray.lint.flow.frame import Frame
from torchstray.lint.flow.trace import UseKind
from torchstray.lint.flow.values import (
    SOME_DIMS,
    UNKNOWN,
    Data,
    Evidence,
    Grad,
    MemberKind,
    Storage,
    prove_tensor,
)


def combine(
    operands: list[Data],
    frame: Frame,
    node: Positioned | None,
    strict: bool = False,
    use: UseKind = UseKind.MIXED,
) -> Data:
    """The result of computing with `operands`. `strict` says that all of them are tensors with dimensions."""
    partner, tensor, tainted = None, strict, False
    for operand in operands:
        if operand.on_model_device and (partner is None or _certainty(operand) >= _certainty(partner)):
            partner = operand
        tensor = tensor or operand.tensor
        tainted = tainted or bool(operand.sources)
    may_be_number = partner is not None and not (strict or partner.tensor or partner.first_input)
    if may_be_number and any(each.explicit_cpu for each in operands):
        partner = None  # What meets a tensor that was brought to the CPU is there too, or is a number.
    if frame.run.before_move or partner is None:
        return _computed(operands, frame, tensor) if tensor or tainted or partner else UNKNOWN
    if tainted:
        _record_mix(operands, partner, frame, node, strict, use)
        if may_be_number and any(each.tensor and each.sources and each.dims != 0 for each in operands):
            return _computed(operands, frame, tensor)  # If this step works, the result is on the CPU.
    return Data(
        tensor, True, evidence=partner.evidence, precise=partner.precise, first_input=partner.first_input
    )


def _certainty(data: Data) -> tuple[bool, Evidence]:
    return data.tensor or data.first_input, data.evidence


def _record_mix(
    operands: list[Data], partner: Data, frame: Frame, node: Positioned | None, strict: bool, use: UseKind
) -> None:
    for operand in operands:
        if operand.sources and (strict or (partner.first_input and operand.tensor)):
            prove_tensor(partner)
        if strict or operand.dims != 0:
            seen = replace(operand, tensor=True, dims=SOME_DIMS) if strict else operand
            frame.record(use, seen, node, partner)
        if partner.precise:
            frame.record(UseKind.UPCAST, operand, node)


def _computed(operands: list[Data], frame: Frame, tensor: bool) -> Data:
    result = Data(tensor, storage=Storage())
    ranks = []
    for operand in operands:
        # A 0-dim or unknown operand is not why a larger result is left behind.
        if operand.tensor or not tensor:
            result.sources |= operand.sources
            ranks.append(operand.dims)
        result.explicit_device |= operand.explicit_device
        result.made_on_cpu |= operand.made_on_cpu and not _may_have_moved(operand, frame)
        result.conditional |= operand.conditional
        result.explicit_cpu |= operand.explicit_cpu
        result.empty |= operand.empty
        result.precise |= operand.precise
        result.grad = result.grad or (None if frame.run.no_grad else _grad_from(operand))
    result.made_on_cpu &= all(each.made_on_cpu for each in operands if each.explicit_device)
    known = [rank for rank in ranks if rank]
    result.dims = max(known) if known else (0 if ranks and None not in ranks else None)
    if result.dims != 0 and 0 in ranks:
        result.sources = frozenset().union(
            *(each.sources for each in operands if each.dims != 0 and each.tensor)
        )
    if not frame.run.before_move and any(each is UNKNOWN for each in operands) and not result.sources:
        result.dims = None
    return result


def _may_have_moved(operand: Data, frame: Frame) -> bool:
    """Whether it is registered, and read by a method for setting up, which may be called after a move."""
    return bool(operand.storage and operand.storage.role) and frame.run.entry not in ("__init__", "")


def _grad_from(operand: Data) -> Grad | None:
    if operand.role is not MemberKind.PARAMETER:
        return operand.grad
    if operand.storage and operand.storage.role:
        return Grad.DERIVED if operand.grad else None
    return Grad.DEMOTED
