"""Libraries that open files from C++ or Rust, and so must be handed the path in the overlay."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

from torchstray.compat.late_patching import PatchesFor
from torchstray.compat.patching import Patch
from torchstray.overlay import disk
from torchstray.overlay.redirected import everywhere, redirected_to
from torchstray.overlay.searches import SearchLog
from torchstray.overlay.tree import Entry, Tree


class Access(Enum):
    READ = auto()
    WRITE = auto()
    """What the file held before is dropped."""
    UPDATE = auto()


@dataclass(frozen=True)
class Mode:
    """An argument that decides the access: a mode as for `open`, or a flag that is true for writing."""

    position: int
    keyword: str
    default: str | bool = "r"

    def access(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Access:
        mode = args[self.position] if len(args) > self.position else kwargs.get(self.keyword, self.default)
        if mode in ("w", "wb", "w+"):
            return Access.WRITE
        return Access.READ if mode in ("r", "rb", False, None) else Access.UPDATE


@dataclass(frozen=True)
class NativeCall:
    name: str
    """Within its module, such as `File.__init__`."""
    access: Access | Mode
    keyword: str = "filename"
    position: int = 0
    """Of the path among the arguments, counting `self`."""


READ, WRITE, UPDATE = Access
_REASON = "It opens the file from native code."

NATIVE_CALLS: dict[str, tuple[NativeCall, ...]] = {
    "torch": (
        NativeCall("_C.PyTorchFileWriter.__init__", WRITE, position=1),
        NativeCall("_C.PyTorchFileReader.__init__", READ, position=1),
        NativeCall("_C.ScriptModule.save", WRITE, position=1),
        NativeCall("_C.ScriptModule._save_for_mobile", WRITE, position=1),
        NativeCall("_C.ScriptFunction.save", WRITE, position=1),
        NativeCall("_C.import_ir_module", READ, position=1),
        NativeCall("_C._autograd._ProfilerResult.save", WRITE, position=1),
        NativeCall("_C._distributed_c10d.FileStore.__init__", UPDATE, "file_name", 1),
        NativeCall("UntypedStorage.from_file", Mode(1, "shared", False)),
        NativeCall("from_file", Mode(1, "shared", False)),
    ),
    "torchvision.io.image": (NativeCall("read_file", READ, "path"), NativeCall("write_file", WRITE)),
    "safetensors._safetensors_rust": (
        NativeCall("serialize_file", WRITE, position=1),
        NativeCall("safe_open", READ),
    ),
    "tokenizers.tokenizers": (
        NativeCall("Tokenizer.save", WRITE, "path", 1),
        NativeCall("Tokenizer.from_file", READ, "path"),
        NativeCall("models.Model.save", UPDATE, "folder", 1),
    ),
    "sentencepiece": (NativeCall("SentencePieceProcessor.LoadFromFile", READ, "arg", 1),),
    "sqlite3.dbapi2": (NativeCall("connect", UPDATE, "database"),),
    "h5py._hl.files": (NativeCall("File.__init__", Mode(2, "mode"), "name", 1),),
    "lmdb": (NativeCall("open", UPDATE, "path"), NativeCall("Environment", UPDATE, "path")),
    "pyarrow": (
        NativeCall("OSFile", Mode(1, "mode"), "path"),
        NativeCall("memory_map", Mode(1, "mode"), "path"),
        NativeCall("create_memory_map", WRITE, "path"),
        NativeCall("input_stream", READ, "source"),
        NativeCall("output_stream", WRITE, "source"),
    ),
    "pyarrow.ipc": (
        *(NativeCall(f"RecordBatch{kind}Writer.__init__", WRITE, "sink", 1) for kind in ("File", "Stream")),
        *(NativeCall(f"RecordBatch{kind}Reader.__init__", READ, "source", 1) for kind in ("File", "Stream")),
    ),
    "pyarrow.parquet.core": (
        NativeCall("ParquetWriter.__init__", WRITE, "where", 1),
        NativeCall("ParquetFile.__init__", READ, "source", 1),
        NativeCall("ParquetDataset.__init__", READ, "path_or_paths", 1),
    ),
    "pyarrow.dataset": (
        NativeCall("dataset", READ, "source"),
        NativeCall("write_dataset", UPDATE, "base_dir", 1),
    ),
    "pyarrow.feather": (
        NativeCall("write_feather", WRITE, "dest", 1),
        NativeCall("read_table", READ, "source"),
    ),
    "pyarrow.csv": (
        NativeCall("write_csv", WRITE, "output_file", 1),
        NativeCall("read_csv", READ, "input_file"),
    ),
    "cv2": (
        NativeCall("imwrite", WRITE),
        NativeCall("imread", READ),
        NativeCall("VideoWriter", WRITE),
        NativeCall("VideoCapture", READ),
    ),
    "soundfile": (NativeCall("SoundFile._open", Mode(2, "mode_int"), "file", 1),),
    "av": (NativeCall("open", Mode(1, "mode"), "file"),),
    "faiss": (NativeCall("write_index", WRITE, position=1), NativeCall("read_index", READ)),
}


class NativeCalls:
    def __init__(self, tree: Tree, searches: SearchLog) -> None:
        self._tree = tree
        self._searches = searches

    def late_patches(self) -> dict[str, PatchesFor]:
        return {name: functools.partial(self._patches, calls) for name, calls in NATIVE_CALLS.items()}

    def _patches(self, calls: tuple[NativeCall, ...], module: ModuleType) -> Iterator[Patch]:
        """A name that this version of the library lacks is left out."""
        for call in calls:
            *owners, name = call.name.split(".")
            owner: Any = module
            for each in owners:
                owner = getattr(owner, each, None)
            if original := getattr(owner, name, None):
                replacement = self._redirected(call, original)
                stored = inspect.getattr_static(owner, name, None)
                if isinstance(stored, staticmethod) or not hasattr(type(stored), "__get__"):
                    replacement = redirected_to(replacement, original)
                if owner is module:
                    package = module.__name__.partition(".")[0]
                    yield from everywhere({id(original): replacement}, _REASON, package)
                else:
                    yield Patch(owner, name, replacement, _REASON)

    def _redirected(self, call: NativeCall, original: Any) -> Callable[..., Any]:
        @functools.wraps(original, updated=())
        def redirected(*args: Any, **kwargs: Any) -> Any:
            access = call.access.access(args, kwargs) if isinstance(call.access, Mode) else call.access
            if len(args) > (at := call.position):
                args = (*args[:at], self._argument(args[at], access), *args[at + 1 :])
            elif call.keyword in kwargs:
                kwargs[call.keyword] = self._argument(kwargs[call.keyword], access)
            return original(*args, **kwargs)

        return redirected

    def _argument(self, given: Any, access: Access) -> Any:
        if isinstance(given, list):
            return [self._argument(each, access) for each in given]
        if not isinstance(given, str | bytes | os.PathLike):
            return given
        text = os.fsdecode(given)
        if text.startswith("file:"):
            path, mark, query = text.removeprefix("file:").removeprefix("//").partition("?")
            if "mode=memory" in query or not path.strip(":") or path == ":memory:":
                return given
            path = self._argument(unquote(path), READ if "mode=ro" in query else access)
            return f"file:{quote(path)}{mark}{query}"
        if text in ("", ":memory:") or "://" in text:
            return given
        return self._path(self._tree.find(text), text, access) or given

    def _path(self, entry: Entry, given: str, access: Access) -> str | None:
        """None where the path that was given will do."""
        tree = self._tree
        if access is READ and not disk.status(entry.stored):
            self._searches.missed(entry)
            return entry.stored if disk.status(given) else None
        if tree.is_real(entry):
            return entry.stored
        if access is READ:
            if not tree.is_own(entry) and disk.is_same(given, entry.stored):
                return None
            return tree.complete_below(entry) if disk.is_folder(entry.stored) else tree.exposed(entry)
        if entry.parent and not disk.is_folder(entry.parent.stored):
            # The library reports the missing folder in its own way, or makes it.
            return tree.place(_first_missing(entry)) + entry.path.removeprefix(_first_missing(entry).path)
        if disk.is_folder(entry.stored):
            return tree.writable_below(entry)
        if access is UPDATE and disk.status((journal := tree.find(f"{entry.path}-wal")).stored):
            tree.writable(journal)  # SQLite keeps the latest rows there.
        return tree.writable(entry, keep=access is UPDATE)


def _first_missing(entry: Entry) -> Entry:
    while entry.parent and not disk.status(entry.parent.stored):
        entry = entry.parent
    return entry
