"""Loading a checkpoint, perhaps from before the repair, into a module with adopted layers or parameters."""

from typing import Any

from torch import Tensor, nn

from torchstray.compat.registration import ASSIGNS, LOAD, buffer_table, parameter_table
from torchstray.mend.failures import listed, warn
from torchstray.mend.members import adopted_members
from torchstray.mend.plan import MovePlan
from torchstray.mend.policy import is_module
from torchstray.state.contents import unlisted_layers
from torchstray.state.writing import Writer


def load(
    module: nn.Module,
    checkpoint: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Stands in for the method that `load_state_dict` calls on each module."""
    _fill_in(module, checkpoint, prefix)
    for name, layer in unlisted_layers(module).items():
        start = f"{prefix}{name}."
        part = {
            key.removeprefix(start): checkpoint.pop(key) for key in list(checkpoint) if key.startswith(start)
        }
        outcome = layer.load_state_dict(part, strict=False, assign=metadata.get(ASSIGNS, False))
        missing += [start + key for key in outcome.missing_keys]
        unexpected += [start + key for key in outcome.unexpected_keys]
    before = _own_tensors(module)
    getattr(type(module), LOAD)(module, checkpoint, prefix, metadata, strict, missing, unexpected, errors)
    after = _own_tensors(module)
    _rebind(module, [(old, after[name]) for name, old in before.items() if after.get(name, old) is not old])


def _fill_in(module: nn.Module, checkpoint: dict[str, Any], prefix: str) -> None:
    """What the checkpoint lacks as a whole keeps its values. A layer that is there in part is an error."""
    absent: dict[str, Any] = {}
    for name, member in adopted_members(module).items():
        key = prefix + name
        entries = member.state_dict(prefix=f"{key}.", keep_vars=True) if is_module(member) else {key: member}
        if member is not None and not any(key in checkpoint for key in entries):
            absent |= entries
    if not absent:
        return
    # A weight that was also registered by hand is in the checkpoint under that name.
    current = module.state_dict(prefix=prefix, keep_vars=True)
    saved = {id(held): checkpoint[key] for key, held in current.items() if key in checkpoint}
    checkpoint.update({key: saved.get(id(held), held) for key, held in absent.items()})
    if lacking := [key for key, held in absent.items() if id(held) not in saved]:
        warn(
            f"the checkpoint lacks {listed(lacking)}, which the repair has registered. "
            "They keep their present values."
        )


def _own_tensors(module: nn.Module) -> dict[str, Any]:
    return {**parameter_table(module), **buffer_table(module)}


def _rebind(module: nn.Module, replaced: list[tuple[Tensor, Tensor]]) -> None:
    """`assign=True` replaces a registered tensor, and the list that also holds it must follow."""
    if not replaced:
        return
    plan, writer = MovePlan(), Writer()
    plan.add(module)
    plan.close()
    for node, new in [(plan.graph.find(old), new) for old, new in replaced]:
        if node is not None:
            writer.replace(node, new)
