"""Short jobs whose peak memory is compared between CUDA's allocator and our model of it.

Each needs only torch and under 12 GiB, and reads no value from the device.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchstray.selfcheck.memory_models import VOCABULARY, Cache, Decoder, DecoderConfig, add_adapters

Workload = Callable[[], None]
MakeOptimizer = Callable[[Iterable[nn.Parameter]], optim.Optimizer]


def peaks_of(workload: Workload) -> dict[str, int]:
    """Run a workload on the current GPU, which nothing else should have used."""
    torch.cuda.reset_peak_memory_stats()
    workload()
    return {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}


def train(
    model: nn.Module,
    loss_of: Callable[[], Tensor],
    *,
    optimizer: MakeOptimizer = optim.AdamW,
    autocast: torch.dtype | None = None,
    accumulate: int = 1,
    clip: bool = False,
) -> None:
    """Take three steps."""
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    update = optimizer(weights)
    for _ in range(3):
        for _ in range(accumulate):
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                loss = loss_of()
            loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(weights, 1.0)
        update.step()
        update.zero_grad()


def token_batch(batch: int, length: int) -> Tensor:
    return torch.zeros(batch, length, dtype=torch.long, device="cuda")


def _decoder(
    config: DecoderConfig,
    dtype: torch.dtype = torch.float32,
    prepare: Callable[[Decoder], object] = Decoder.train,
    kernel: SDPBackend | None = None,
    **training: Any,
) -> None:
    with torch.device("cuda"):
        model = Decoder(config).to(dtype)
    prepare(model)
    tokens = token_batch(8, 1024)
    with sdpa_kernel(kernel) if kernel else nullcontext():
        train(model, lambda: F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()), **training)


def _generation(
    config: DecoderConfig, dtype: torch.dtype, mode: Callable[[], AbstractContextManager[Any]]
) -> None:
    with torch.device("cuda"):
        model = Decoder(config).to(dtype).eval()
    tokens = token_batch(16, 1024)
    cache: Cache = {}
    with torch.no_grad(), mode():
        for _ in range(4):
            tokens = model(tokens, cache)[:, -1:].argmax(-1)


def _wide_mlp(optimizer: MakeOptimizer, **training: Any) -> None:
    """Nearly all of its memory is weights and what the optimizer makes of them."""
    with torch.device("cuda"):
        sizes = (2048, 8192, 4096, 6144, 1000)
        model = nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(sizes)))
        x = torch.zeros(64, sizes[0])
    train(model, lambda: model(x).square().mean(), optimizer=optimizer, **training)


def _translation(**training: Any) -> None:
    """torch's own encoder and decoder, moved from the CPU."""
    model = nn.Transformer(512, 8, 3, 3, batch_first=True).cuda()
    source, target = torch.zeros(32, 256, 512).cuda(), torch.zeros(32, 200, 512).cuda()
    mask = nn.Transformer.generate_square_subsequent_mask(200, device=source.device)
    call = partial(model, source, target, tgt_mask=mask, tgt_is_causal=True)
    train(model, lambda: F.mse_loss(call(), target), **training)


def _contrastive() -> None:
    with torch.device("cuda"):
        tower = nn.Sequential(nn.Linear(1024, 4096), nn.BatchNorm1d(4096), nn.SiLU(), nn.Linear(4096, 512))
        views, labels = torch.zeros(2, 8192, 1024), torch.arange(8192)

    def loss_of() -> Tensor:
        left, right = (F.normalize(tower(view), dim=-1) for view in views)
        logits = left @ right.T / 0.07
        return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)

    with torch.backends.cudnn.flags(enabled=False):
        train(tower, loss_of)


def _recommender() -> None:
    with torch.device("cuda"):
        items, score = nn.Embedding(400_000, 128), nn.Linear(128, VOCABULARY)
        history, clicks = token_batch(4096, 50), torch.zeros(4096, VOCABULARY)
    loss = F.binary_cross_entropy_with_logits
    train(nn.ModuleList([items, score]), lambda: loss(score(items(history).mean(1)), clicks))


def _freeze_all_but_last_block(model: Decoder) -> None:
    model.requires_grad_(False).blocks[-1].requires_grad_()


_GPT = DecoderConfig()
_LLAMA = DecoderConfig(width=1536, heads=12, key_heads=4, dropout=0, norm=nn.RMSNorm)
_MASKED = DecoderConfig(has_mask=True)
_BFLOAT, _HALF = torch.bfloat16, torch.float16
_with_adapters = partial(add_adapters, names=("query", "value"))

WORKLOADS: dict[str, Workload] = {
    "gpt": partial(_decoder, _GPT),
    "gpt, autocast bfloat16": partial(_decoder, _GPT, autocast=_BFLOAT),
    "gpt, autocast float16, clipped": partial(_decoder, _GPT, autocast=_HALF, clip=True),
    "gpt, bfloat16, masked": partial(_decoder, _MASKED, _BFLOAT),
    "gpt, math attention": partial(_decoder, _GPT, kernel=SDPBackend.MATH),
    "gpt, float16, efficient attention": partial(
        _decoder, _GPT, _HALF, kernel=SDPBackend.EFFICIENT_ATTENTION
    ),
    "gpt, checkpointed": partial(_decoder, DecoderConfig(layers=8, reentrant_checkpoint=False)),
    "gpt, last block only": partial(_decoder, _GPT, prepare=_freeze_all_but_last_block, autocast=_HALF),
    "gpt, reentrant checkpoints": partial(
        _decoder, DecoderConfig(layers=8, reentrant_checkpoint=True), autocast=_BFLOAT
    ),
    "llama, bfloat16": partial(_decoder, _LLAMA, _BFLOAT),
    "llama, accumulated": partial(_decoder, _LLAMA, autocast=_BFLOAT, accumulate=2),
    "llama, LoRA": partial(_decoder, _LLAMA, _BFLOAT, _with_adapters),
    "llama, generation": partial(_generation, _LLAMA, _BFLOAT, torch.inference_mode),
    "gpt, LoRA": partial(_decoder, _GPT, prepare=_with_adapters, autocast=_BFLOAT),
    "gpt, generation under autocast": partial(
        _generation, _GPT, torch.float32, partial(torch.autocast, "cuda", _HALF)
    ),
    "translation": _translation,
    "contrastive": _contrastive,
    "translation, autocast": partial(_translation, autocast=_BFLOAT),
    "recommender": _recommender,
    "SGD": partial(_wide_mlp, partial(optim.SGD, momentum=0.9, weight_decay=0.01)),
    "SGD, fused": partial(_wide_mlp, partial(optim.SGD, momentum=0.9, fused=True)),
    "SGD, no foreach": partial(_wide_mlp, partial(optim.SGD, momentum=0.9, nesterov=True, foreach=False)),
    "Adam": partial(_wide_mlp, partial(optim.Adam, weight_decay=0.01)),
    "Adam, no foreach": partial(_wide_mlp, partial(optim.Adam, foreach=False)),
    "AdamW, fused": partial(_wide_mlp, partial(optim.AdamW, fused=True), clip=True),
    "AdamW, foreach": partial(_wide_mlp, partial(optim.AdamW, foreach=True, amsgrad=True)),
    "RMSprop": partial(_wide_mlp, partial(optim.RMSprop, momentum=0.9, centered=True)),
    "Adagrad": partial(_wide_mlp, optim.Adagrad),
    "Adadelta": partial(_wide_mlp, optim.Adadelta),
    "NAdam": partial(_wide_mlp, optim.NAdam),
    "RAdam": partial(_wide_mlp, optim.RAdam),
    "Adamax": partial(_wide_mlp, optim.Adamax),
    "Rprop": partial(_wide_mlp, optim.Rprop),
}
