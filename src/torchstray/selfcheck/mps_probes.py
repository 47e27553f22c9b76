"""Small calls that an Apple GPU may refuse, and their neighbours that it should run."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchstray.selfcheck.refusal_probes import Probe


def _eye(device: str) -> Tensor:
    return torch.eye(2, device=device)


def _image(device: str, size: int) -> Tensor:
    return torch.ones(1, 1, size, size, device=device)


PROBES: dict[str, Probe] = {
    "float64 from a factory": lambda d: torch.ones(2, dtype=torch.float64, device=d),
    "float64 moved": lambda d: torch.ones(2, dtype=torch.float64).to(d),
    "float64 moved as float32": lambda d: torch.ones(2, dtype=torch.float64).to(d, torch.float32),
    "float64 copied in": lambda d: _eye(d).copy_(torch.ones(2, 2, dtype=torch.float64)),
    "float64 scalar on the CPU": lambda d: _eye(d) * torch.tensor(2.0, dtype=torch.float64),
    "cast to float64": lambda d: _eye(d).double(),
    "cast to float64 on the way back": lambda d: _eye(d).to("cpu", torch.float64),
    "sum in float64": lambda d: _eye(d).sum(dtype=torch.float64),
    "layer of float64": lambda d: nn.Linear(2, 2).double().to(d),
    "complex128": lambda d: torch.ones(2, dtype=torch.complex128).to(d),
    "complex64": lambda d: torch.ones(2, dtype=torch.complex64).to(d),
    "eig": lambda d: torch.linalg.eig(_eye(d)),
    "eigh": lambda d: torch.linalg.eigh(_eye(d)),
    "qr": lambda d: torch.linalg.qr(_eye(d)),
    "svd": lambda d: torch.linalg.svd(_eye(d)),
    "cholesky": lambda d: torch.linalg.cholesky(_eye(d)),
    "matrix_exp": lambda d: torch.linalg.matrix_exp(_eye(d)),
    "mode": lambda d: _eye(d).mode(),
    "poisson": lambda d: torch.poisson(_eye(d)),
    "gamma sample": lambda d: torch.distributions.Gamma(_eye(d) + 1, 1).sample(),
    "gradient of cdist": lambda d: torch.cdist(_eye(d).requires_grad_(), _eye(d) + 1, p=1).sum().backward(),
    "adaptive pool of 4 to 2": lambda d: F.adaptive_avg_pool2d(_image(d, 4), 2),
    "adaptive pool of 5 to 2": lambda d: F.adaptive_avg_pool2d(_image(d, 5), 2),
    "adaptive pool of 2 to 4": lambda d: F.adaptive_avg_pool2d(_image(d, 2), 4),
    "type by name": lambda d: torch.ones(2).type(_eye(d).type()),
}
