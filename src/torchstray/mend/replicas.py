"""`DataParallel` copies what is registered to each device. This gives a replica its own strays as well."""

from typing import Any

from torch import Tensor, nn

from torchstray.compat.modules import own_buffers, own_children, own_parameters
from torchstray.compat.registration import REPLICATE, add_own_pre_hook, remove_pre_hook, replicated_parameters
from torchstray.mend.carrying import relocating
from torchstray.mend.members import is_module
from torchstray.mend.methods import overrides_in
from torchstray.mend.survey import MovePlan
from torchstray.mend.treatment import is_tensor
from torchstray.state.holding import Reference
from torchstray.state.tags import device_of
from torchstray.state.walk import walk

_ORIGINAL = "_torchstray_original"


def replicate(module: nn.Module) -> nn.Module:
    """The replica is still empty here, and its device unknown, so the rest waits for its first call."""
    replica: nn.Module = getattr(type(module), REPLICATE)(module)
    for name in overrides_in(replica):
        del vars(replica)[name]
    vars(replica)[_ORIGINAL] = module
    add_own_pre_hook(replica, _localise)
    return replica


def _localise(root: nn.Module, args: tuple[Any, ...]) -> None:
    replicas = [replica for replica in nn.Module.modules(root) if _ORIGINAL in vars(replica)]
    counterparts: dict[int, Any] = {}
    for replica in replicas:
        remove_pre_hook(replica, _localise)
        counterparts |= _counterparts(vars(replica).pop(_ORIGINAL), replica)
    tensors = [*filter(is_tensor, counterparts.values()), *(held.value for held in walk(args))]
    device = next((device_of(tensor) for tensor in tensors if is_tensor(tensor)), None)

    def is_unreplicated(holding: Reference) -> bool:
        return id(holding.value) not in counterparts

    survey = MovePlan()
    nodes = survey.add(root, is_unreplicated)
    own = set(map(id, counterparts.values()))
    originals = [(node, counterparts[id(node.value)]) for node in nodes if id(node.value) in counterparts]
    survey.close()
    for node in nodes:
        node.borrowed = id(node.value) not in own
        if id(node.value) in counterparts or id(node.value) in own:
            survey.tensors.pop(node, None)

    def localised(tensor: Tensor) -> Tensor:
        return tensor.to(device) if device and device_of(tensor).type == device.type else tensor

    with relocating(localised, survey, copies=True) as relocation:
        for node, counterpart in originals:
            relocation.writer.replace(node, counterpart)
        relocation.carry(node for node in survey.tensors if not node.memoised)


def _counterparts(original: nn.Module, replica: nn.Module) -> dict[int, Any]:
    """By the id of each registered thing in the original, its copy in the replica."""
    copies = {**own_children(replica), **own_buffers(replica), **replicated_parameters(replica)}
    registered = {**own_children(original), **own_buffers(original), **own_parameters(original)}
    pairs = {
        id(held): copies[name] for name, held in registered.items() if is_tensor(held) or is_module(held)
    }
    return {id(original): replica, **pairs}
