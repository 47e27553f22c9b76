"""Make a move carry everything: `repair`, `move`, `BufferList` and `BufferDict`."""

import torch  # noqa: F401 - Before any module of ours is half loaded: see `diagnose.subprocesses`.
