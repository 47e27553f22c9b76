"""The simulated accelerators. They raise errors and emit events, and know no rule."""

import torch  # noqa: F401 - Before any module of ours is half loaded: see `diagnose.subprocesses`.
