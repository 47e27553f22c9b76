import glob
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from torchstray.overlay import OverlayError, landlock, scratch_overlay

needs_landlock = pytest.mark.skipif(not landlock.is_available(), reason="This system has no Landlock.")


def changes(overlay):
    return {os.path.relpath(change.path): change.kind.value for change in overlay.changes()}


def searches(overlay):
    return {os.path.relpath(s.path): [os.path.relpath(p) for p in s.written] for s in overlay.searches()}


def test_changes_are_what_the_job_would_leave(overlay):
    with overlay.redirecting():
        Path("out/last.tmp").write_text("new")
        os.replace("out/last.tmp", "out/last.pt")
        os.rename("best.pt", "previous.pt")
        shutil.rmtree("out/step-1")
        Path("log.txt").write_text("new")
        open("data/a.txt", "a").close()
        Path(tempfile.mkdtemp(), "temporary").touch()
    assert changes(overlay) == {
        "out/last.pt": "created",
        "previous.pt": "created",
        "log.txt": "replaced",
        "best.pt": "deleted",
        "out/step-1": "deleted",
    }


def test_a_search_is_a_look_in_vain_for_what_is_written_later(overlay):
    with overlay.redirecting():
        assert not os.path.exists("run/last.pt")
        assert not glob.glob("empty/epoch-*.pt")
        assert not Path("never.pt").exists()
        os.makedirs("run")
        for name in ("run/last.pt", "empty/epoch-1.pt", "empty/log.txt"):
            Path(name).touch()
    assert searches(overlay) == {"run/last.pt": ["run/last.pt"], "empty": ["empty/epoch-1.pt"]}


def test_making_folders_copying_and_rotating_are_no_searches(overlay):
    with overlay.redirecting():
        if not os.path.exists("run"):
            os.makedirs("run")
        Path("run/a/b").resolve().mkdir(parents=True)
        shutil.copy("best.pt", "run/copy.pt")
        for step in (100, 200):
            Path(f"run/step-{step}.pt").touch()
            assert os.listdir("run")
    assert searches(overlay) == {}


def test_a_snapshot_takes_back_later_writes(overlay):
    overlay.write(Path("first"), b"1")
    restore = overlay.snapshot()
    for _ in range(2):
        with overlay.redirecting():
            os.rename("first", "second")
            os.remove("best.pt")
        restore()
        assert changes(overlay) == {"first": "created"}


def test_the_scratch_folder_and_unused_caches_are_removed_after_an_error(project, tmp_path):
    def fail(overlay):
        with overlay.redirecting():
            os.makedirs("a/b")
            os.chmod("a", 0)
            os.remove("best.pt")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), scratch_overlay() as overlay:
        fail(overlay)
    assert not overlay.folder.exists()
    assert not (tmp_path / "cache").exists()


def test_downloads_stay_real_but_computed_tables_do_not(overlay, tmp_path):
    hugging_face = tmp_path / "cache/huggingface"
    with overlay.redirecting():
        for name in ("hub", "datasets"):
            (hugging_face / name / "file").touch()
    assert list(hugging_face.rglob("file")) == [hugging_face / "hub/file"]


def test_a_cache_that_holds_the_project_is_protected(project, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(project.parent))
    with scratch_overlay() as overlay, overlay.redirecting():
        os.remove("best.pt")
    assert Path("best.pt").exists()


def test_no_scratch_folder_is_an_error_before_the_start(project, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(project / "missing"))
    with pytest.raises(OverlayError, match="Set TMPDIR"), scratch_overlay():
        pass


def test_a_missing_backstop_is_said(project, monkeypatch):
    monkeypatch.setattr(landlock, "is_available", lambda: False)
    with scratch_overlay() as overlay:
        assert "no Landlock" in overlay.warning
        assert overlay.warning in overlay.caveats()


def test_children_and_later_launches_share_the_overlay(overlay, python):
    overlay.write(Path("settings.py"), b"NAME = 'spawned'")
    first = python("""
        import multiprocessing, os, pathlib, subprocess, sys
        import settings
        for method, name in (("fork", "forked"), ("spawn", settings.NAME)):
            child = multiprocessing.get_context(method).Process(target=os.mkdir, args=(name,))
            child.start()
            child.join()
        pathlib.Path("tool.py").write_text("open('bare', 'w')")
        subprocess.run([sys.executable, "tool.py"], env={}, check=True)
    """)
    assert first.returncode == 0, first.stderr
    assert python("import os; print(*sorted(os.listdir()))").stdout.split() == sorted(
        [*os.listdir(), "bare", "forked", "spawned", "settings.py", "tool.py"]
    )


@needs_landlock
@pytest.mark.parametrize("call", ["unlink(b'best.pt')", "creat(b'new', 0o600)", "truncate(b'log.txt', 0)"])
def test_the_backstop_refuses_an_unknown_writer_and_owns_the_failure(call, overlay, python):
    finished = python(f"""
        import ctypes, os
        if ctypes.CDLL(None, use_errno=True).{call} < 0:
            raise RuntimeError(os.strerror(ctypes.get_errno()))
    """)
    assert "limit of torchstray" in overlay.limit_behind(finished.stderr.splitlines()[-1])


def test_only_a_file_that_native_code_could_not_see_is_our_limit(overlay):
    overlay.write(Path("model.bin"), b"")
    assert "model.bin" in overlay.limit_behind("Error: cannot open model.bin for reading")
    assert overlay.limit_behind("Error: cannot open other.bin for reading") is None
    assert overlay.limit_behind("KeyError: 'model.bin'") is None


def test_a_copy_of_a_hollow_checkpoint_takes_no_space(overlay):
    with overlay.redirecting():
        with open("last.bin", "wb") as file:
            file.seek(2**30)
            file.write(b"end")
        shutil.copy("last.bin", "best.pt")
        with open("best.pt", "rb") as file:
            file.seek(2**30 - 1)
            assert file.read() == b"\0end"
        assert os.stat("best.pt").st_blocks < 10_000


def test_the_scratch_folder_goes_when_its_owner_is_killed(project):
    code = "from torchstray.overlay import *; import os\nwith scratch_overlay() as o:\n"
    code += "    print(o.folder, end='', flush=True); os.kill(os.getpid(), 9)"
    folder = subprocess.run([sys.executable, "-Bc", code], capture_output=True, text=True).stdout
    deadline = time.monotonic() + 30
    while os.path.exists(folder) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert folder
    assert not os.path.exists(folder)


def test_a_long_temporary_folder_leaves_room_for_a_socket(tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 60)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    with scratch_overlay() as overlay:
        assert len(f"{overlay.environment()['TMPDIR']}/torch-shm-dir-123456/manager.sock") < 104


def test_pythons_own_io_module_can_be_imported_and_is_redirected(python):
    finished = python("import _pyio; _pyio.open('log.txt', 'w').close(); print(repr(open('log.txt').read()))")
    assert finished.stdout == "''\n", finished.stderr
