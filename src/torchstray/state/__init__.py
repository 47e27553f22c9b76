"""The one walk over what a module holds: paths, and reading and writing them."""

import torch  # noqa: F401 - Before any module of ours is half loaded: see `diagnose.subprocesses`.
