"""Copies of a repaired model that get strays of their own: deep copies, and `DataParallel` replicas."""

import copy
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from torchstray.compat.copying import memo_for_functions
from torchstray.compat.modules import add_own_pre_hook, own_buffers, own_children, own_parameters
from torchstray.compat.patching import patched
from torchstray.compat.registration import REPLICATE, remove_pre_hook, replicated_parameters
from torchstray.mend.methods import overrides_in
from torchstray.mend.plan import MovePlan
from torchstray.mend.policy import is_module, is_tensor
from torchstray.mend.transaction import move_transaction
from torchstray.state.copies import function_with
from torchstray.state.object_graph import Node
from torchstray.state.reference import Reference, ReferenceKind
from torchstray.state.tags import device_of
from torchstray.state.walk import is_state, walk

_ORIGINAL = "_torchstray_original"


def is_in_closure(reference: Reference) -> bool:
    return is_state(reference.value) and any(step.slot is ReferenceKind.CELL for step in reference.lineage())


@contextmanager
def closures_copied(module: nn.Module, memo: dict[int, Any]) -> Iterator[None]:
    """Around a deep copy of `module`: each function that closes over its state gets cells of its own."""
    nodes = _holders_of_state(module)
    cells = [
        node.value for node in nodes if type(node.value) is types.CellType and id(node.value) not in memo
    ]
    # The cells are filled last, since one may hold the module itself.
    memo.update({id(cell): types.CellType() for cell in cells})
    for function in (node.value for node in nodes if type(node.value) is types.FunctionType):
        if function.__closure__ and id(function) not in memo:
            closure = (memo.get(id(cell), cell) for cell in function.__closure__)
            memo[id(function)] = function_with(function, closure)
    with patched(memo_for_functions() if cells else ()):
        yield
        for cell in cells:
            memo[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)


def _holders_of_state(module: nn.Module) -> set[Node]:
    plan = MovePlan()
    plan.add(module)
    pending = [*plan.tensors, *plan.modules]
    found = set(pending)
    while pending:
        holders = {place.holder for place in pending.pop().places} - found
        found |= holders
        pending += holders
    return found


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

    def is_unreplicated(reference: Reference) -> bool:
        return id(reference.value) not in counterparts

    plan = MovePlan()
    nodes = plan.add(root, is_unreplicated)
    own = set(map(id, counterparts.values()))
    originals = [(node, counterparts[id(node.value)]) for node in nodes if id(node.value) in counterparts]
    plan.close()
    for node in nodes:
        node.copy_on_write = id(node.value) not in own
        if id(node.value) in counterparts or id(node.value) in own:
            plan.tensors.pop(node, None)

    def localised(tensor: Tensor) -> Tensor:
        return tensor.to(device) if device and device_of(tensor).type == device.type else tensor

    with move_transaction(localised, plan, copies=True) as transaction:
        for node, counterpart in originals:
            transaction.writer.replace(node, counterpart)
        transaction.carry(node for node in plan.tensors if not node.memoised)


def _counterparts(original: nn.Module, replica: nn.Module) -> dict[int, Any]:
    """By the id of each registered thing in the original, its copy in the replica."""
    copies = {**own_children(replica), **own_buffers(replica), **replicated_parameters(replica)}
    registered = {**own_children(original), **own_buffers(original), **own_parameters(original)}
    pairs = {
        id(held): copies[name] for name, held in registered.items() if is_tensor(held) or is_module(held)
    }
    return {id(original): replica, **pairs}
