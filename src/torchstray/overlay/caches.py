"""The caches that stay real, or each launch would download or compile their content again.

None holds anything that is computed from a model's values. So the tables that `datasets` caches are not here.
"""

import os
from collections.abc import Iterator
from pathlib import Path


def real_caches() -> list[Path]:
    """Leaves out any that holds the working folder or the home folder: those are the user's own files."""
    own = (Path.cwd(), Path.home().resolve())
    caches = dict.fromkeys(cache.expanduser().resolve() for cache in _caches())
    return [cache for cache in caches if not any(folder.is_relative_to(cache) for folder in own)]


def _caches() -> Iterator[Path]:
    cache = _named("XDG_CACHE_HOME") or Path("~/.cache")
    hugging_face = _named("HF_HOME") or cache / "huggingface"
    yield _named("HF_HUB_CACHE") or _named("HUGGINGFACE_HUB_CACHE") or hugging_face / "hub"
    yield _named("HF_XET_CACHE") or hugging_face / "xet"
    yield (_named("HF_DATASETS_CACHE") or hugging_face / "datasets") / "downloads"
    yield (_named("TORCH_HOME") or cache / "torch") / "hub"
    yield _named("TORCH_EXTENSIONS_DIR") or cache / "torch_extensions"
    yield from (cache / name for name in ("clip", "whisper", "kagglehub", "matplotlib"))


def _named(variable: str) -> Path | None:
    return Path(value) if (value := os.environ.get(variable)) else None
