"""Facts about a live model and its source. Nothing here makes a finding."""

import torch  # noqa: F401 - Before any module of ours is half loaded: see `diagnose.subprocesses`.
