"""Against modules of our own that have the trackers' names. Nothing here opens a connection."""

import sys

import pytest


@pytest.fixture
def install(tmp_path, monkeypatch):
    names = []

    def install(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.syspath_prepend(tmp_path)
        names.append(name)

    yield install
    for name in names:
        sys.modules.pop(name, None)


def test_a_mode_that_the_program_asks_for_is_overruled(overlay, install):
    install("wandb", "def init(project=None, mode=None): return project, mode\ndef login(key): raise OSError")
    with overlay.redirecting():
        import wandb

        assert wandb.login("key")
        assert wandb.init("a", mode="online") == wandb.init("a", "online") == ("a", "disabled")
    assert "Switched off: wandb." in overlay.caveats()


def test_a_tracking_server_becomes_a_scratch_folder(overlay, install):
    install("mlflow", "def set_tracking_uri(uri): return uri")
    with overlay.redirecting():
        import mlflow

        assert str(overlay.folder) in mlflow.set_tracking_uri("the team's server")


def test_uploads_to_the_hub_are_skipped(overlay, monkeypatch):
    hub = pytest.importorskip("huggingface_hub.hf_api")
    monkeypatch.setattr(hub, "get_session", lambda: pytest.fail("It tried to connect."))
    with overlay.redirecting():
        assert hub.create_repo("me/model").repo_id == "me/model"
        assert hub.upload_folder(repo_id="me/model", folder_path="out", run_as_future=True).result().oid
        assert (
            hub.HfApi().upload_file(path_or_fileobj="best.pt", path_in_repo="a", repo_id="model").commit_url
        )
    assert "Switched off: uploads to the Hugging Face Hub." in overlay.caveats()
