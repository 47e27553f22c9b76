"""Turn device events and a model's state into findings."""

import torch  # noqa: F401 - Before any module of ours is half loaded: see `diagnose.subprocesses`.
