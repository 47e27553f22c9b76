"""The functions of installed libraries whose loops and counters are rewritten like the user's own."""

from fnmatch import fnmatch
from functools import cache
from pathlib import PurePath

_FUNCTIONS = {
    "*/transformers/trainer.py": ("_inner_training_loop", "_run_epoch", "get_batch_samples"),
    "*/transformers/trainer_callback.py": ("on_step_end", "on_epoch_end"),
    "*lightning*/loops/training_epoch_loop.py": ("_should_check_val_epoch", "_should_check_val_fx"),
    "*lightning*/callbacks/model_checkpoint.py": (
        "on_train_batch_end",
        "on_train_epoch_end",
        "on_validation_end",
    ),
    "*/diffusers/pipelines/*/pipeline_*.py": ("__call__",),
    "*/stable_baselines3/common/o*_policy_algorithm.py": ("learn",),
}


@cache
def functions_to_rewrite(file: str) -> tuple[str, ...]:
    """Empty for any other file."""
    path = PurePath(file).as_posix()
    return next((names for pattern, names in _FUNCTIONS.items() if fnmatch(path, pattern)), ())
