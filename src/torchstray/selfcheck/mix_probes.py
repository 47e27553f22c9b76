"""Trials written as a user would write them: mix_probes.txt has one expression a line."""

import ast
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchstray.selfcheck.trials import MixTrial


def _matrix() -> torch.Tensor:
    return torch.rand(2, 2) / 2 + torch.eye(2) / 2


# An expression's operands are the names from this table that occur in it, in order of appearance.
_OPERANDS: dict[str, Callable[[], Any]] = {
    **dict.fromkeys("xyz", _matrix),
    **dict.fromkeys("uvw", lambda: torch.rand(2)),
    **dict.fromkeys("st", lambda: torch.rand(())),
    **dict.fromkeys("ij", lambda: torch.tensor([1, 0])),
    **dict.fromkeys(["seq", "mem"], lambda: torch.rand(2, 2, 8)),
    **dict.fromkeys(["query", "key", "value"], lambda: torch.rand(1, 2, 2, 8)),
    **dict.fromkeys(["h0", "c0"], lambda: torch.rand(1, 2, 8)),
    "one": lambda: torch.rand(1),
    "empty": lambda: torch.empty(0),
    "k": lambda: torch.tensor(1),
    "flag": lambda: torch.tensor(True),
    "mask": lambda: torch.eye(2).bool(),
    "lengths": lambda: torch.tensor([2, 1]),
    "image": lambda: torch.rand(2, 2, 4, 4),
    "weight": lambda: _matrix().requires_grad_(),
    "scale": lambda: torch.rand((), requires_grad=True),
    "linear": lambda: nn.Linear(8, 2),
    "conv": lambda: nn.Conv2d(2, 2, 3),
    "deconv": lambda: nn.ConvTranspose2d(2, 2, 3),
    "batch_norm": lambda: nn.BatchNorm2d(2),
    "group_norm": lambda: nn.GroupNorm(1, 2),
    "instance_norm": lambda: nn.InstanceNorm2d(2, affine=True, track_running_stats=True),
    "layer_norm": lambda: nn.LayerNorm(8),
    "rms_norm": lambda: nn.RMSNorm(8),
    "prelu": nn.PReLU,
    "embedding": lambda: nn.Embedding(2, 2),
    "bag": lambda: nn.EmbeddingBag(2, 2),
    "lstm": lambda: nn.LSTM(8, 8),
    "gru": lambda: nn.GRU(8, 8),
    "rnn": lambda: nn.RNN(8, 8),
    "lstm_cell": lambda: nn.LSTMCell(8, 8),
    "gru_cell": lambda: nn.GRUCell(8, 8),
    "rnn_cell": lambda: nn.RNNCell(8, 8),
    "attention": lambda: nn.MultiheadAttention(8, 1),
    "encoder": lambda: nn.TransformerEncoderLayer(8, 1, 8, dropout=0.0),
}


def _put(tensor: torch.Tensor, index: Any, value: Any) -> torch.Tensor:
    tensor[index] = value
    return tensor


def _grad(output: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor | None:
    output.sum().backward()
    return leaf.grad


def _adam(parameter: torch.Tensor, average: torch.Tensor, step: torch.Tensor, **options: Any) -> torch.Tensor:
    parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.Adam([parameter], **options)
    optimizer.state[parameter] = {"step": step, "exp_avg": average, "exp_avg_sq": torch.ones_like(parameter)}
    optimizer.step()
    return parameter


_NAMES: dict[str, Any] = {"torch": torch, "nn": nn, "F": nn.functional, "D": torch.distributions}
_NAMES |= {"put": _put, "grad": _grad, "adam": _adam}


def groups() -> dict[str, Callable[[], Iterator[MixTrial]]]:
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    return {line: partial(_trials, line) for line in lines if line and not line.startswith("#")}


def trial(expression: str) -> MixTrial:
    nodes = [node for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)]
    ordered = (node.id for node in sorted(nodes, key=lambda node: node.col_offset))
    names = list(dict.fromkeys(name for name in ordered if name in _OPERANDS))
    torch.manual_seed(0)
    return MixTrial(
        " ".join(names),
        [_OPERANDS[name]() for name in names],
        lambda operands: eval(expression, _NAMES | dict(zip(names, operands, strict=True))),
    )


def _trials(expression: str) -> Iterator[MixTrial]:
    yield trial(expression)
