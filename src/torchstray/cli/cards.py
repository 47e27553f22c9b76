"""The options that describe the simulated cards."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from torchstray.device_names import (
    DEFAULT_GPU_MODEL,
    DEVICES_WITH_CARDS,
    GPU_MODELS,
    MOST_GPUS,
    NATIVE,
    check_count,
    gpu_model_named,
)

_Command = TypeVar("_Command", bound=Callable[..., Any])

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([MGT])(?:i?B)?)?", re.IGNORECASE)
_SCALES = {"M": 2**20, "G": 2**30, "T": 2**40}
_LEAST, _MOST = 2**20, 2**44

gpus_option = click.option(
    "--gpus",
    type=click.IntRange(1, MOST_GPUS),
    metavar="N",
    default=1,
    show_default=True,
    help="How many of them.",
)


def card_options(command: _Command) -> _Command:
    """Adds the arguments `gpu_model` and `gpu_memory`, which is in bytes. Each is None if it is not given."""
    model = click.option(
        "--gpu-model",
        metavar="CARD",
        callback=_parse_model,
        help=f"The card to simulate: {', '.join(GPU_MODELS)}.  [default: {DEFAULT_GPU_MODEL}]",
    )
    memory = click.option(
        "--gpu-memory",
        metavar="SIZE",
        callback=_parse_size,
        help="Its memory, such as 24GB or 8192MiB, if that is not the card's own.",
    )
    return model(memory(command))


def require_simulable(
    device: str, gpus: int, *, profile: bool, gpu_model: str | None, gpu_memory: int | None
) -> None:
    """Refuse the flags that make no sense for this device."""
    if device == NATIVE and gpus > 1:
        raise click.UsageError("--gpus counts simulated devices, and --device native simulates none.")
    try:
        check_count(device, gpus)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if (profile or gpu_model or gpu_memory) and device not in DEVICES_WITH_CARDS:
        flag = "--profile" if profile else "--gpu-model" if gpu_model else "--gpu-memory"
        why = (
            "on real ones, use torch.profiler"
            if device == NATIVE
            else f"there is no model of {device}'s costs"
        )
        raise click.UsageError(
            f"{flag} describes a simulated CUDA device, so it needs --device cuda ({why})."
        )


def _parse_model(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    try:
        return None if text is None else gpu_model_named(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _parse_size(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    """A card's "GB" is a GiB, and so is a number alone."""
    if text is None:
        return None
    match = _SIZE.fullmatch(text.strip())
    size = float(match[1]) * _SCALES[(match[2] or "G").upper()] if match else 0
    if not _LEAST <= size <= _MOST:
        raise click.BadParameter(f"{text!r} is not a size between 1MiB and 16TiB, such as 24GB or 8192MiB.")
    return int(size)
