import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.skipif(find_spec("torch_xla") is None, reason="needs torch-xla")
def test_on_real_xla():
    """torch-xla must be imported before a process's first backward pass, and cannot be unloaded."""
    names = (
        "mend/test_real_xla.py",
        "postmortem/test_postmortem.py",
        "postmortem/test_native.py",
    )
    files = [Path(__file__).parent / name for name in names]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "torch_xla", "-q", "--tb=short", "-k", "not meta", *files],
        env=os.environ | {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
