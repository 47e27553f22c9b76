"""Libraries that keep a job's loops in their own code."""

from torchstray.compat.late_patching import PatchesFor
from torchstray.dry_run.loops.short_loop import Context


def late_patches(context: Context) -> dict[str, PatchesFor]:
    return {}
