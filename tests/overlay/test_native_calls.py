"""Each library overwrites a real file and writes into a new folder, and reads both back."""

import os

import pytest

ROUND_TRIPS = {
    "torch": "torch.save(torch.ones(3), path); assert torch.load(path, mmap=True).sum() == 3",
    "torch.jit": "torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(path); assert torch.jit.load(path)",
    "numpy": """
numpy.ones(3).tofile(path); numpy.memmap(path, float)[0] = 2
assert numpy.fromfile(path).sum() == 4""",
    "safetensors.torch": """
import torch
safetensors.torch.save_file({"a": torch.ones(3)}, path)
assert safetensors.torch.load_file(path)["a"].sum() == 3""",
    "tokenizers": """
tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save(path)
assert tokenizers.Tokenizer.from_file(path).get_vocab() == {"a": 0}
assert os.path.exists(tokenizers.Tokenizer.from_file(path).model.save("out")[0])""",
    "sqlite3": """
open(path, "w").close()
sqlite3.connect(path).executescript("create table t (a); insert into t values (3)").connection.close()
assert list(sqlite3.connect(f"file:{path}?mode=ro", uri=True).execute("select a from t")) == [(3,)]""",
    "torch.distributed.checkpoint": """
from torch.distributed import checkpoint
checkpoint.save({"a": torch.ones(3)}, checkpoint_id=path + ".d")
checkpoint.load(state := {"a": torch.zeros(3)}, checkpoint_id=path + ".d")
assert state["a"].sum() == 3""",
    "h5py": """
for mode in "wa":
    with h5py.File(path, mode) as file: file[mode] = 1
with h5py.File(path) as file: assert list(file) == ["a", "w"]""",
    "pyarrow.parquet": """
import pyarrow.feather
table = pyarrow.table({"a": [1]})
pyarrow.parquet.write_table(table, path); assert pyarrow.parquet.read_table(path) == table
pyarrow.feather.write_feather(table, path); assert pyarrow.feather.read_table(path) == table
pyarrow.parquet.write_to_dataset(table, path + ".d")
assert pyarrow.parquet.read_table(path + ".d") == table""",
    "PIL.Image": "PIL.Image.new('L', (2, 2)).save(path, 'png'); assert PIL.Image.open(path).size == (2, 2)",
    "cv2": """
import numpy
assert cv2.imwrite(path + ".png", numpy.zeros((2, 2), "uint8")) and cv2.imread(path + ".png").size == 12""",
    "lmdb": """
with lmdb.open(path + ".d") as store, store.begin(write=True) as change: change.put(b"a", b"b")
assert os.listdir(path + ".d")""",
    "soundfile": "soundfile.write(path, [0.0], 8000, format='wav'); assert soundfile.read(path)[1] == 8000",
    "tensorboard": """
from torch.utils.tensorboard import SummaryWriter
with SummaryWriter(path + ".d") as writer: writer.add_scalar("loss", 1)
assert os.listdir(path + ".d")""",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ROUND_TRIPS)
def test_a_library_reads_back_what_it_wrote(library, project, overlay):
    pytest.importorskip(library)
    with overlay.redirecting():
        os.mkdir("new")
        for path in ("best.pt", "new/file", str(project / "out/latest/weights.bin")):
            exec(f"import os, {library}\n{ROUND_TRIPS[library]}", {"path": path})
    assert len(overlay.changes()) >= 3


def test_saving_into_a_missing_folder_fails_as_it_would(overlay):
    import torch

    with overlay.redirecting(), pytest.raises(RuntimeError, match="does not exist") as failure:
        torch.save(1, "missing/last.pt")
    assert overlay.limit_behind(str(failure.value)) is None


def test_a_large_data_set_is_not_copied_to_be_read(overlay, tmp_path):
    numpy = pytest.importorskip("numpy")
    with (data := tmp_path / "tokens.bin").open("wb") as file:
        file.truncate(2**27)
    with overlay.redirecting():
        tokens = numpy.memmap(data)
        tokens[0] = 1
        tokens.flush()
    assert not overlay.changes()
    assert numpy.fromfile(data, "uint8", 1) == 0


def test_a_read_only_lmdb_is_neither_copied_nor_locked(overlay, tmp_path):
    lmdb = pytest.importorskip("lmdb")
    lmdb.open(str(store := tmp_path / "store")).close()
    (store / "lock.mdb").unlink()
    with overlay.redirecting():
        lmdb.open(str(store), readonly=True).close()
    assert os.listdir(store) == ["data.mdb"]
    assert not list(overlay.folder.glob("files/**/data.mdb"))
