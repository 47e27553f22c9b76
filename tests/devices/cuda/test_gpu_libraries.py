import importlib
import sys

import pytest

from torchstray.devices.simulation import Simulation

TRYING = "try:\n {}\n found = True\nexcept ImportError:\n found = False"
ASKING = {
    "find_spec": "import importlib.util\nfound = importlib.util.find_spec('flash_attn') is not None",
    "try": TRYING.format("from flash_attn.ops import kernel"),
    "suppress": "from contextlib import suppress\nfound = False\n"
    "with suppress(ImportError):\n import flash_attn\n found = True",
    "function": "import importlib\ndef has(name):\n try:\n  return bool(importlib.import_module(name))\n"
    " except Exception:\n  return False\nfound = has('flash_attn')",
    "through its own module": TRYING.format("from . import kernels"),
}
INSISTING = {
    "plain": "import flash_attn\nfound = True",
    "better error": "try:\n import flash_attn\nexcept ImportError:\n raise SystemExit\nfound = True",
    "through another library": TRYING.format("import other_library"),
}


@pytest.fixture
def finds(tmp_path, monkeypatch):
    """Whether a library with this source finds an installed flash_attn."""
    files = {
        "flash_attn/__init__.py": "try:\n import flash_attn.ops\nexcept ImportError:\n raise SystemExit",
        "flash_attn/ops.py": "kernel = None",
        "library/kernels.py": "import flash_attn",
        "site-packages/other_library.py": "import flash_attn",
    }
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")

    def finds(source):
        for name, text in (files | {"library/__init__.py": source}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()
        return importlib.import_module("library").found

    yield finds
    for name in list(sys.modules):
        if name.partition(".")[0] in ("flash_attn", "library", "other_library"):
            del sys.modules[name]


@pytest.mark.parametrize("before", ["", "import flash_attn\n"], ids=["first", "after a plain import"])
@pytest.mark.parametrize("source", ASKING.values(), ids=ASKING)
def test_code_that_can_do_without_is_told_no(gpu, finds, source, before):
    assert not finds(before + source)
    assert "flash_attn needs a real GPU" in gpu.caveats[0]


@pytest.mark.parametrize("source", INSISTING.values(), ids=INSISTING)
def test_an_import_with_no_way_around_works(gpu, finds, source):
    assert finds(source)
    assert gpu.caveats == []


def test_the_setting_turns_it_off(finds, monkeypatch):
    monkeypatch.setenv("TORCHSTRAY_HIDE_GPU_LIBRARIES", "0")
    with Simulation():
        assert finds(ASKING["try"])


def test_a_library_that_is_not_installed_needs_no_caveat(gpu):
    assert importlib.util.find_spec("sageattention") is None
    assert gpu.caveats == []


@pytest.mark.slow
def test_transformers_gets_its_default_attention(gpu):
    from transformers import AutoModel, LlamaConfig

    config = LlamaConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1, vocab_size=8)
    model = AutoModel.from_config(config, attn_implementation="flash_attention_2")
    assert model.config._attn_implementation == "sdpa"
    assert "flash_attention_2" in gpu.caveats[0]


def test_a_child_is_spawned_after_such_a_library_was_imported(launch, tmp_path):
    (tmp_path / "flash_attn.py").touch()
    (tmp_path / "job.py").write_text(
        "import multiprocessing, flash_attn\n"
        "def work():\n"
        "    import torch\n"
        "    print(torch.ones(1, device='cuda').device)\n"
        "if __name__ == '__main__':\n"
        "    child = multiprocessing.get_context('spawn').Process(target=work)\n"
        "    child.start()\n"
        "    child.join()\n"
    )
    run = launch.run("job.py")
    assert (run.status, run.stdout) == (0, "cuda:0\n"), run.stderr
