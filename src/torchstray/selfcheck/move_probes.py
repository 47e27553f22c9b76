"""Questions about what a move keeps, and about torch_xla's API. Each answer is made of JSON's types."""

import copy
import io
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import nn

Question = Callable[[str], object]

_XLA_MODEL = "torch_xla.core.xla_model"
_QUESTIONS: dict[str, Question] = {}
_XLA_QUESTIONS: dict[str, Question] = {}


def questions(kind: str) -> dict[str, Question]:
    """Those that can be asked of this kind of device, by name."""
    return _QUESTIONS | (_XLA_QUESTIONS if kind == "xla" else {})


def _question(function: Question) -> Question:
    return _QUESTIONS.setdefault(function.__name__, function)


def _xla_question(function: Question) -> Question:
    return _XLA_QUESTIONS.setdefault(function.__name__, function)


def _keeps_weight(layer: nn.Linear, move: Callable[[nn.Module], Any]) -> bool:
    before = layer.weight
    move(layer)
    return layer.weight is before


def _train(layer: nn.Linear, optimizer: torch.optim.Optimizer) -> bool:
    before = layer.weight.detach().cpu().clone()
    layer(torch.ones(1, 2, device=layer.weight.device)).sum().backward()
    if layer.weight.device.type == "xla":
        import_module(_XLA_MODEL).optimizer_step(optimizer, barrier=True)
    else:
        optimizer.step()
    return not torch.equal(before, layer.weight.detach().cpu())


@_question
def parameter_identity(device: str) -> object:
    return {
        f"to {device}": _keeps_weight(nn.Linear(2, 2), lambda layer: layer.to(device)),
        f"to {device} again": _keeps_weight(nn.Linear(2, 2).to(device), lambda layer: layer.to(device)),
        f"cast on {device}": _keeps_weight(nn.Linear(2, 2).to(device), nn.Module.bfloat16),
        "back to cpu": _keeps_weight(nn.Linear(2, 2).to(device), nn.Module.cpu),
        "cast on cpu": _keeps_weight(nn.Linear(2, 2), nn.Module.double),
        "to_empty": _keeps_weight(nn.Linear(2, 2), lambda layer: layer.to_empty(device=device)),
    }


@_question
def old_and_new_parameter(device: str) -> object:
    layer = nn.Linear(2, 2)
    old = layer.weight
    vars(old)["note"] = "kept"
    layer.bias.requires_grad_(False)
    layer(torch.ones(2)).sum().backward()
    layer.to(device)
    new: Any = layer.weight
    return {
        "devices": [str(getattr(tensor, "device", None)) for tensor in (old, old.grad, new, new.grad)],
        "type": [type(new).__name__, new.type(), new.is_xla, new.is_cuda, new.is_leaf],
        "attribute": hasattr(new, "note"),
        "frozen": layer.bias.requires_grad,
    }


@_question
def tied_weights(device: str) -> object:
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model.to(device)
    return [model[1].weight is model[0].weight, len(list(model.parameters()))]


@_question
def shared_layer(device: str) -> object:
    layer = nn.Linear(2, 2)
    return len(list(nn.Sequential(layer, layer).to(device).parameters()))


@_question
def aliases_of_a_buffer(device: str) -> object:
    model: Any = nn.Module()
    model.first = model.second = nn.Buffer(torch.ones(2))
    model.listed = [model.first]
    model.to(device)
    return [model.first is model.second, str(model.first.device), str(model.listed[0].device)]


@_question
def tensor_hook(device: str) -> object:
    layer = nn.Linear(2, 2)
    calls: list[torch.Tensor] = []
    layer.weight.register_hook(calls.append)
    layer.to(device)(torch.ones(2, device=device)).sum().backward()
    return len(calls)


@_question
def optimizer_trains(device: str) -> object:
    early, late = nn.Linear(2, 2), nn.Linear(2, 2).to(device)
    optimizers = [torch.optim.Adam(layer.parameters()) for layer in (early, late)]
    return {
        "built before": _train(early.to(device), optimizers[0]),
        "built after": _train(late, optimizers[1]),
    }


@_question
def assigning_data(device: str) -> None:
    nn.Linear(2, 2).weight.data = torch.ones(2, 2, device=device)


@_question
def assigning_cpu_data(device: str) -> None:
    nn.Linear(2, 2).to(device).weight.data = torch.ones(2, 2)


@_question
def running_statistics_update(device: str) -> object:
    updated = {}
    for place in ("cpu", device):
        mean, variance = torch.zeros(2, device=place), torch.ones(2, device=place)
        nn.functional.batch_norm(torch.ones(3, 2, device=device), mean, variance, training=True)
        updated[place] = bool(mean.cpu().any())
    return updated


@_question
def deep_copy(device: str) -> object:
    return str(copy.deepcopy(nn.Linear(2, 2).to(device)).weight.device)


@_question
def to_numpy(device: str) -> None:
    torch.ones(2, device=device).numpy()


@_xla_question
def saved_device(device: str) -> object:
    xm = import_module(_XLA_MODEL)
    devices = {}
    for name, save in {"xm.save": xm.save, "torch.save": torch.save}.items():
        file = io.BytesIO()
        save(nn.Linear(2, 2).to(device).state_dict(), file)
        file.seek(0)
        devices[name] = str(torch.load(file)["weight"].device)
    return devices


@_xla_question
def one_process(device: str) -> object:
    torch_xla, xm = import_module("torch_xla"), import_module(_XLA_MODEL)
    runtime = torch_xla.runtime
    return {
        "devices": [str(xm.xla_device()), str(torch_xla.device()), xm.get_xla_supported_devices()],
        "ordinals": [runtime.world_size(), runtime.global_ordinal(), xm.is_master_ordinal()],
        "all_reduce": xm.all_reduce(xm.REDUCE_SUM, torch.ones(2, device=device)).tolist(),
        "mesh_reduce": xm.mesh_reduce("tag", 3, sum),
    }


@_xla_question
def device_loader(device: str) -> object:
    xm, loaders = import_module(_XLA_MODEL), import_module("torch_xla.distributed.parallel_loader")
    events: list[str] = []
    loader = loaders.MpDeviceLoader([{"x": (torch.ones(1), name)} for name in "ab"], xm.xla_device())
    for batch in loader:
        xm.add_step_closure(events.append, (f"closure {batch['x'][1]}",))
        events.append(str(batch["x"][0].device))
    return [len(loader), events]
