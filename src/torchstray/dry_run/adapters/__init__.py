"""Libraries whose loops need more than the rewriting that `loops/library_loops.py` asks for."""

from functools import partial

from torchstray.compat.late_patching import PatchesFor
from torchstray.dry_run.adapters import accelerate, generation, lightning
from torchstray.dry_run.loops.short_loop import Context

_ADAPTERS = {
    "accelerate.accelerator": accelerate.patches,
    "lightning.pytorch.loops.fit_loop": lightning.patches,
    "pytorch_lightning.loops.fit_loop": lightning.patches,
    "lightning.pytorch.callbacks.model_checkpoint": lightning.checkpoint_patches,
    "pytorch_lightning.callbacks.model_checkpoint": lightning.checkpoint_patches,
    "transformers.generation.utils": generation.patches,
}


def late_patches(context: Context) -> dict[str, PatchesFor]:
    return {module: partial(patches, context) for module, patches in _ADAPTERS.items()}
