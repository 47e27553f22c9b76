"""Switches off experiment trackers and uploads to a model hub: a dry run's numbers and weights mean nothing.

Each tracker is put in its own disabled or offline mode, so that the program's calls go on working. A variable
does that for tools in other processes, and a patch for a program that asks for a mode outright.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from torchstray.compat.late_patching import PatchesFor
from torchstray.compat.patching import Patch

_REASON = "Nothing of a dry run may be published."
_COMMIT = "0" * 40
_HUB_COMMITS = (
    "create_commit",
    "upload_file",
    "upload_folder",
    "delete_file",
    "delete_files",
    "delete_folder",
)
_HUB_CHANGES = (
    *(
        "upload_large_folder",
        "preupload_lfs_files",
        "create_branch",
        "delete_branch",
        "create_tag",
        "delete_tag",
    ),
    *("delete_repo", "move_repo", "update_repo_settings", "update_repo_visibility", "super_squash_history"),
)


class Trackers:
    def __init__(self, folder: str, on_use: Callable[[str], None]) -> None:
        """A tracker that must write somewhere gets `folder`. `on_use` hears the name of each one used."""
        self._folder = folder
        self._on_use = on_use

    def variables(self) -> dict[str, str]:
        return {
            "WANDB_MODE": "disabled",
            "WANDB_ERROR_REPORTING": "false",
            "SWANLAB_MODE": "disabled",
            "NEPTUNE_MODE": "debug",
            "COMET_START_ONLINE": "0",
            "COMET_AUTO_LOG_DISABLE": "1",
            "CLEARML_OFFLINE_MODE": "1",
            "MLFLOW_TRACKING_URI": self._mlflow,
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    @property
    def _mlflow(self) -> str:
        return f"file://{self._folder}/mlruns"

    def late_patches(self) -> dict[str, PatchesFor]:
        store = self._mlflow
        forced: dict[str, dict[str, dict[str, object] | None]] = {
            "wandb": {"init": {"mode": "disabled"}, "login": None},
            "swanlab": {"init": {"mode": "disabled"}, "login": None},
            "neptune": {name: {"mode": "debug"} for name in ("init_run", "init_model", "Run.__init__")},
            "comet_ml": {
                "start": {"online": False},
                "Experiment.__init__": {"disabled": True},
                "login": None,
            },
            "trackio": {"init": {"space_id": None, "dataset_id": None}},
            "aim": {"Run.__init__": {"repo": self._folder}},
            "mlflow": {
                "set_tracking_uri": {"uri": store},
                "set_registry_uri": {"uri": store},
                "MlflowClient.__init__": {"tracking_uri": store, "registry_uri": store},
            },
        }
        table: dict[str, PatchesFor] = {
            name: functools.partial(self._tracker, calls) for name, calls in forced.items()
        }
        return table | {"huggingface_hub.hf_api": self._hub}

    def _tracker(self, calls: dict[str, dict[str, object] | None], module: ModuleType) -> Iterator[Patch]:
        """`calls` has the arguments to force on each function, or None to skip it."""
        for path, arguments in calls.items():
            owner_name, _, name = path.rpartition(".")
            owner = getattr(module, owner_name, None) if owner_name else module
            if owner and (original := getattr(owner, name, None)):
                yield Patch(owner, name, self._forced(module.__name__, original, arguments), _REASON)

    def _forced(self, tracker: str, original: Any, arguments: dict[str, object] | None) -> Any:
        @functools.wraps(original)
        def forced(*args: Any, **kwargs: Any) -> Any:
            self._on_use(tracker)
            if arguments is None:
                return True
            signature = inspect.signature(original)
            positional = list(signature.parameters)[: len(args)]
            takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
            values = list(args)
            for name, value in arguments.items():
                if name in positional:
                    values[positional.index(name)] = value
                elif name in signature.parameters or takes_any:
                    kwargs[name] = value
            return original(*values, **kwargs)

        return forced

    def _hub(self, module: ModuleType) -> Iterator[Patch]:
        """The module's functions are methods of one instance, bound as it was imported."""
        for name in ("create_repo", *_HUB_COMMITS, *_HUB_CHANGES):
            if original := getattr(module.HfApi, name, None):
                skipped = self._skipped_upload(module, original)
                yield Patch(module.HfApi, name, skipped, _REASON)
                if bound := getattr(module, name, None):
                    yield Patch(module, name, skipped.__get__(bound.__self__), _REASON)

    def _skipped_upload(self, module: ModuleType, original: Any) -> Any:
        @functools.wraps(original)
        def skipped(api: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._on_use("uploads to the Hugging Face Hub")
            given = inspect.signature(original).bind(api, *args, **kwargs).arguments
            repository = given.get("repo_id", "")
            url = f"{api.endpoint}/{repository if '/' in repository else f'user/{repository}'}"
            result = None
            if original.__name__ == "create_repo":
                result = module.RepoUrl(url, endpoint=api.endpoint)
            elif original.__name__ in _HUB_COMMITS:
                result = module.CommitInfo(f"{url}/commit/{_COMMIT}", "", "", _COMMIT)
            if not given.get("run_as_future"):
                return result
            future: Future[Any] = Future()
            future.set_result(result)
            return future

        return skipped
