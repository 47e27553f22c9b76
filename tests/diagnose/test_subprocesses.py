import subprocess
import sys

import pytest

import torchstray

# As pytest's does, this finder comes before every other and takes torchstray's modules for itself.
CHILD = """
import sys
from importlib.machinery import PathFinder

class Rewriter:
    def find_spec(self, name, path, target=None):
        return PathFinder.find_spec(name, path) if name.startswith("torchstray") else None

sys.meta_path.insert(0, Rewriter())
from torchstray import Report, install
print("torch" in sys.modules)
from torchstray import {name}
import torch
print(torch.cuda.device_count())
"""


@pytest.mark.parametrize("name", ["simulate", "repair", "ignore"])
def test_a_child_joins_when_torchstray_is_what_first_imports_torch(name):
    with torchstray.simulate("cuda", gpus=3):
        child = subprocess.run(
            [sys.executable, "-c", CHILD.format(name=name)], capture_output=True, text=True
        )
    assert child.stdout.split() == ["False", "3"], child.stderr
