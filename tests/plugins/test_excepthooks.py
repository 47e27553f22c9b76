import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

PROGRAM = """\
import sys, threading, torchstray
earlier = sys.excepthook
sys.excepthook = lambda *error: (print("earlier hook", file=sys.stderr), earlier(*error))
torchstray.install()
hook = sys.excepthook
torchstray.install()
assert sys.excepthook is hook and "torch" not in sys.modules

import torch
if sys.argv[1] == "xla":
    import torch_xla

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.eye(2)
        self.second = torch.eye(2)
    def forward(self, x, in_thread):
        if in_thread:
            return torch.cat([x, self.first])
        return torch.cat([x, self.second])

model, x = Net().to(sys.argv[1]), torch.ones(2, 2, device=sys.argv[1])
thread = threading.Thread(target=model, args=(x, True))
thread.start()
thread.join()
model(x, False)
"""
NEEDS_XLA = pytest.mark.skipif(find_spec("torch_xla") is None, reason="needs torch-xla")


def python(*arguments):
    environment = os.environ | {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("device", ["meta", pytest.param("xla", marks=NEEDS_XLA)])
def test_uncaught_errors_are_explained_in_every_thread(tmp_path, device):
    script = tmp_path / "train.py"
    script.write_text(PROGRAM)
    result = python(script, device)
    in_thread, in_main = result.stderr.split("earlier hook")
    assert f"error[unregistered-tensor]: `first` is on cpu, but meets tensors on {device}" in in_thread
    assert "   17 |         self.second = torch.eye(2)" in in_main
    assert (result.returncode, in_main.count("torchstray: "), in_main.count("RuntimeError: ")) == (1, 1, 1)


def test_a_program_without_torch_fails_as_it_would_have():
    failure = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); 1 / 0"
    plain, installed = (
        python("-c", f"{first_line}\n{failure}")
        for first_line in ("", "import torchstray; torchstray.install()")
    )
    assert (installed.returncode, installed.stdout, installed.stderr) == (1, "False\n", plain.stderr)
