import os

import pytest

from torchstray.report import writing
from torchstray.report.writing import replace_file


@pytest.fixture
def file(tmp_path):
    file = tmp_path / "alone" / "model.py"
    file.parent.mkdir()
    file.write_text("old text")
    return file


def contents(folder):
    return {each.name: each.read_text() for each in folder.iterdir()}


def test_a_hard_link_stays_one(file):
    os.link(file, file.with_name("link"))
    replace_file(file, b"new")
    assert contents(file.parent) == {"model.py": "new", "link": "new"}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_owner_and_mode_stay(file):
    os.chown(file, 1234, 4321)
    file.chmod(0o664)
    replace_file(file, b"new")
    assert (file.stat().st_uid, file.stat().st_gid, file.stat().st_mode & 0o777) == (1234, 4321, 0o664)


def test_file_in_a_read_only_folder_is_written_in_place(file, monkeypatch):
    def refuse(**_):
        raise PermissionError

    monkeypatch.setattr(writing.tempfile, "mkstemp", refuse)
    replace_file(file, b"new")
    assert contents(file.parent) == {"model.py": "new"}


def test_a_full_disk_leaves_the_file_and_no_copy(file, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writing.shutil, "copystat", full)
    with pytest.raises(OSError, match="No space"):
        replace_file(file, b"new")
    assert contents(file.parent) == {"model.py": "old text"}


def test_a_write_in_place_that_fails_halfway_is_undone(file):
    resource = pytest.importorskip("resource")
    os.link(file, file.with_name("link"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            replace_file(file, b"a new and much longer text")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert file.read_text() == "old text"
