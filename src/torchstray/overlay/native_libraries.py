"""The functions that open a file from C++ or Rust, and what each does to it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Access(Enum):
    READ = auto()
    WRITE = auto()
    """What the file held before is dropped."""
    UPDATE = auto()
    ADD = auto()
    """It puts a few small files in a folder."""


@dataclass(frozen=True)
class Mode:
    """An argument that decides the access: a mode as for `open`, or a flag."""

    position: int
    keyword: str
    default: str | bool = "r"
    means_reading: bool = False
    """For a flag. Otherwise it is true for writing."""

    def access(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Access:
        mode = args[self.position] if len(args) > self.position else kwargs.get(self.keyword, self.default)
        if self.means_reading:
            return Access.READ if mode else Access.UPDATE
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


READ, WRITE, UPDATE, ADD = Access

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
        NativeCall("models.Model.save", ADD, "folder", 1),
    ),
    "sentencepiece": (NativeCall("SentencePieceProcessor.LoadFromFile", READ, "arg", 1),),
    "sqlite3.dbapi2": (NativeCall("connect", UPDATE, "database"),),
    "h5py._hl.files": (NativeCall("File.__init__", Mode(2, "mode"), "name", 1),),
    "lmdb": tuple(
        NativeCall(name, Mode(3, "readonly", False, means_reading=True), "path")
        for name in ("open", "Environment")
    ),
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
