"""The models of the memory workloads. They need only torch, and no cuDNN."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

VOCABULARY = 16_000
Cache = dict[nn.Module, tuple[Tensor, Tensor]]


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    width: int = 1024
    layers: int = 4
    heads: int = 16
    key_heads: int = 16
    dropout: float = 0.1
    norm: type[nn.LayerNorm | nn.RMSNorm] = nn.LayerNorm
    has_mask: bool = False
    """Whether attention gets a mask, and not `is_causal`."""
    reentrant_checkpoint: bool | None = None
    """None for no checkpointing."""


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        key_width = config.width // config.heads * config.key_heads
        self.query, self.out = (nn.Linear(config.width, config.width) for _ in range(2))
        self.key, self.value = (nn.Linear(config.width, key_width) for _ in range(2))

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        config, length = self.config, x.shape[1]
        query, key, value = (
            layer(x).unflatten(-1, (-1, config.width // config.heads)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        if cache is not None:
            if self in cache:
                key, value = torch.cat([cache[self][0], key], 2), torch.cat([cache[self][1], value], 2)
            cache[self] = key, value
        mask = x.new_ones(length, length, dtype=torch.bool).tril() if config.has_mask else None
        y = F.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            dropout_p=config.dropout * self.training,
            is_causal=mask is None and length > 1,
            enable_gqa=config.key_heads != config.heads,
        )
        result: Tensor = self.out(y.transpose(1, 2).flatten(2))
        return result


class Block(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        width = config.width
        self.norm, self.attention = config.norm(width), Attention(config)
        self.drop = nn.Dropout(config.dropout)
        self.mlp = nn.Sequential(
            config.norm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        x = x + self.drop(self.attention(self.norm(x), cache))
        result: Tensor = x + self.drop(self.mlp(x))
        return result


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.words = nn.Embedding(VOCABULARY, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.head = nn.Sequential(config.norm(config.width), nn.Linear(config.width, VOCABULARY, bias=False))

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        x, reentrant = self.words(tokens), self.config.reentrant_checkpoint
        for block in self.blocks:
            run = block if reentrant is None else partial(checkpoint, block, use_reentrant=reentrant)
            x = run(x, cache)
        logits: Tensor = self.head(x)
        return logits


class LowRankAdapter(nn.Module):
    """LoRA: a frozen layer, with a trained product of two thin matrices added to it."""

    def __init__(self, frozen: nn.Linear, rank: int = 16) -> None:
        super().__init__()
        like = {"device": frozen.weight.device, "dtype": frozen.weight.dtype, "bias": False}
        self.frozen = frozen
        self.adapter = nn.Sequential(
            nn.Dropout(0.05),
            nn.Linear(frozen.in_features, rank, **like),  # type: ignore[arg-type]
            nn.Linear(rank, frozen.out_features, **like),  # type: ignore[arg-type]
        )

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.frozen(x) + 2 * self.adapter(x)
        return result


def add_adapters(model: nn.Module, names: tuple[str, ...]) -> None:
    """Freeze `model`, and put an adapter around each of its layers that has one of these names."""
    model.requires_grad_(False)
    for parent in list(model.modules()):
        for name in names:
            if isinstance(layer := getattr(parent, name, None), nn.Linear):
                setattr(parent, name, LowRankAdapter(layer))
