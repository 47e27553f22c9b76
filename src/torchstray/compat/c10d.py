"""The private parts of `torch.distributed` through which gloo is put in NCCL's place."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.internals import Internal

_C10D = "torch.distributed.distributed_c10d"

NEW_GROUP = Internal(_C10D, "_new_process_group_helper", "Every way of making a process group ends here.")
SPLIT_SOURCE = Internal(_C10D, "_get_split_source", "Only NCCL makes a new group by splitting another.")
NCCL_TIMEOUT = Internal(_C10D, "default_pg_nccl_timeout", "A build without NCCL has none, and warns.")
HAS_TORCH_FUNCTION = Internal(
    _C10D, "has_torch_function", "A mode that handles a collective is off when the process group gets it."
)
DEVICE_TYPES = Internal(
    _C10D, "ProcessGroup._device_types", "It decides where the collectives of objects put their bytes."
)
DDP_COLLECTIVES = tuple(
    Internal("torch.distributed", name, "DistributedDataParallel runs this collective from C++.")
    for name in ("_verify_params_across_processes", "_broadcast_coalesced")
)
BUILD_BUCKETS, REBUILD_BUCKETS = (
    Internal("torch.distributed", f"Reducer.{name}", "DistributedDataParallel allocates its buckets here.")
    for name in ("__init__", "_rebuild_buckets")
)
NEW_REDUCER = Internal("torch.distributed", "Reducer.__init__", "A reducer owns its group from C++.")
RENDEZVOUS_STORE = Internal(
    "torch.distributed.rendezvous", "_create_c10d_store", "It waits until every rank has connected."
)
CHECKPOINT_RANKS = Internal(
    "torch.distributed.checkpoint.utils", "_DistWrapper.__init__", "It divides a checkpoint among the ranks."
)
CHECKPOINT_COVERAGE = Internal(
    "torch.distributed.checkpoint.default_planner", "_validate_global_plan", "It wants every rank's shard."
)
CONSOLIDATE_STATE = Internal(
    "torch.distributed.optim.zero_redundancy_optimizer",
    "ZeroRedundancyOptimizer.consolidate_state_dict",
    "It asks each rank for its part of the state.",
)
_WORLD = Internal(_C10D, "_world", "It holds the names that `get_backend` and `get_backend_config` give.")

GATHERS_INTO_ONE = ("_allgather_base", "all_gather_single")
SCATTERS_FROM_ONE = ("_reduce_scatter_base", "reduce_scatter_single")
POINT_TO_POINT = ("send", "recv", "recv_anysource")
COLLECTIVES = (
    *GATHERS_INTO_ONE,
    *SCATTERS_FROM_ONE,
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "gather_single", "scatter"),
    *("allgather", "allgather_coalesced", "allgather_into_tensor_coalesced", "all_gather_single_coalesced"),
    *("reduce_scatter", "reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
)
"""The methods of `ProcessGroup`, under the names that any version of torch has for them."""
FUNCTIONAL_NAMESPACES = frozenset({"_c10d_functional", "_dtensor"})
"""Their operators return new tensors, and call those of `c10d` from C++."""


def backends_of(group: object) -> dict[str, str]:
    """Such as `{"cuda": "nccl"}`. Empty for a group that torch does not know."""
    pairs = _WORLD.value.pg_backend_config.get(group, "").split(",")
    return dict(pair.split(":") for pair in pairs if pair)


def rename_backend(group: object, name: str, config: str) -> None:
    world = _WORLD.value
    world.pg_map[group] = name, world.pg_map[group][1]
    world.pg_backend_config[group] = config


def finished_work(results: list[Tensor]) -> Any:
    """What an asynchronous collective returns, for one that is over already."""
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(results)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def fake_backend() -> Any:
    """Torch's backend that talks to nobody. Importing its module registers it."""
    import_module("torch.testing._internal.distributed.fake_pg")
    return torch.distributed.Backend("fake")


def is_fake(group: Any) -> bool:
    return bool(group._get_backend(torch.device("cpu")).name() == "fake")


def store_in_memory() -> Any:
    return torch._C._distributed_c10d.HashStore()


def keep_own_state(optimizer: Any) -> None:
    """Leave a `ZeroRedundancyOptimizer` as consolidating would, if no other rank had any state."""
    optimizer._sync_param_groups(optimizer.param_groups, optimizer.optim.param_groups)
    optimizer._all_state_dicts = [optimizer.optim.state_dict()]


def group_of(operator: Any, args: Sequence[Any]) -> Any:
    """Of a call of a `c10d` operator, which gets it boxed."""
    position = [each.name for each in operator._schema.arguments].index("process_group")
    return torch.distributed.ProcessGroup.unbox(args[position])


def results_of(operator: Any, outputs: Any) -> Any:
    """What a `c10d` operator returns once it has filled `outputs`, its first argument."""
    tensors = [outputs] if isinstance(outputs, Tensor) else outputs
    work = finished_work(tensors[0] if tensors and isinstance(tensors[0], list) else tensors).boxed()
    return (None, work, (outputs, work))[len(operator._schema.returns)]
