"""The functions of installed libraries whose loops and counters are rewritten like the user's own."""

from fnmatch import fnmatch
from pathlib import PurePath

_FUNCTIONS = {
    "*/transformers/trainer.py": ("_inner_training_loop", "_run_epoch"),
    "*/transformers/trainer_callback.py": ("on_step_end", "on_epoch_end"),
    "*/diffusers/pipelines/*/pipeline_*.py": ("__call__",),
    "*/stable_baselines3/common/o*_policy_algorithm.py": ("learn",),
}


def functions_to_rewrite(file: str) -> tuple[str, ...]:
    path = PurePath(file).as_posix()
    return next((names for pattern, names in _FUNCTIONS.items() if fnmatch(path, pattern)), ())
