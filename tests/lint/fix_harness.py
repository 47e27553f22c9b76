"""Try to break the safe fixes: a program that works must print the same after `check --fix`.

    python tests/lint/fix_harness.py [COUNT] [FIRST_SEED]

Each seed gives a module with a stray, and code that uses it: later assignments, subclasses, casts, scripting,
DDP, pickles. It runs on the CPU and on simulated CUDA, and prints its outputs and its checkpoint's keys.
"""

import contextlib
import io
import random
import runpy
import sys
import tempfile
import textwrap
import warnings
from collections import Counter
from pathlib import Path

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

import torchstray
from torchstray.lint.files.workspace import Workspace
from torchstray.lint.runner import Checker
from torchstray.report.finding import FixSafety

PRELUDE = """\
import collections, copy, functools, pickle
import numpy as np
import torch
import torch.distributions as D
from torch import nn
device = "cuda" if torch.cuda.is_available() else "cpu"
def show(*values):
    print(*(each.cpu().tolist() if torch.is_tensor(each) else each for each in values))
"""

# The lines of the constructor, and what `forward` returns. `held` is the stray.
STRAYS = [
    ("self.held = TENSOR", "x * self.held"),
    ("self.held: torch.Tensor = TENSOR", "x + self.held"),
    ("self.held, self.size = TENSOR, 4", "x + self.held"),
    ("self.held = first = TENSOR\nself.held = self.held + first", "x + self.held"),
    ("if flag:\n    self.held = TENSOR\nelse:\n    self.held = VALUE", "x + self.held"),
    ("if flag:\n    self.held = TENSOR\nself.size, self.held = 4, self.held * 2", "x + self.held"),
    ("self.held = TENSOR\nfor _ in range(2):\n    self.held = self.held * 3", "x + self.held"),
    ("self.held = TENSOR if flag else VALUE", "x * self.held"),
    ("self.held = given if given is not None else TENSOR", "x * self.held"),
    ("self.held = [TENSOR, TENSOR]", "x * self.held[0] + self.held[1]"),
    ("self.held = (TENSOR, VALUE)", "x * self.held[0] + self.held[1]"),
    ("self.held = {0: TENSOR, 1: TENSOR}", "x * self.held[0] + self.held[1]"),
    ("self.held = []\nfor _ in range(2):\n    self.held.append(TENSOR)", "x * self.held[0] + self.held[1]"),
    ("self.held = D.Normal(TENSOR, torch.ones(4))", "self.held.log_prob(x)"),
    ("self.held = D.Uniform(-TENSOR.abs() - 9, 9.0)", "x + self.held.log_prob(x)"),
    ("self.register_buffer('source', TENSOR)\nself.held = self.source", "x * self.held + self.source"),
    ("self.held = TENSOR\nself.register_buffer('source', self.held)", "x * self.held + self.source"),
    ("self.register_buffer('source', TENSOR)\nself.held = [self.source]", "x * self.held[0]"),
    ("self.held = self.fc.bias.data", "x * self.held"),
    ("pass", "x * self.held"),  # It reads the constant of the class.
    ("pass", "x + torch.ones(x.size(0)) / 3"),
]
TENSORS = [
    "torch.rand(4)",
    "(torch.arange(4) / 3)",
    "torch.full((4,), 70000.1)",
    "torch.linspace(0, 1, 4).exp()",
]
VALUES = [*TENSORS, "None", "0.3", "np.ones(4)", "nn.Parameter(torch.rand(4))", "torch.rand(4).to_sparse()"]
# One on each line, for the module `m`. One that does not fit the stray fails before the fix, and is dropped.
USERS = """\
m.held = VALUE
m.held = [VALUE, VALUE]
m.held = m.held.double()
m.held += 1
m.held[0] = VALUE
m.held[0] += 1
m.held.mul_(2)
m.held[1].zero_()
m.held.data = TENSOR
m.held.requires_grad_()
m.held.append(TENSOR)
m.held.reverse()
m.held.update({0: TENSOR})
m.held.loc = TENSOR
m.held.loc.add_(1)
setattr(m, "he" + "ld", VALUE)
del m.held; m.held = VALUE
kept = m.held; kept[0] = 2
kept = m.held; show(kept is m.held)
Part.held = TENSOR
m.source = TENSOR
m.source += 1
m.fc = nn.Linear(4, 4)
m.fc.bias.data = TENSOR
m.register_buffer("other", m.held)
m.half().float()
m.to(torch.bfloat16).to(torch.float32)
m.to(torch.ones(1).half()).to(torch.ones(1))
m.type(torch.half).type(torch.float)
m.apply(lambda each: each.half().float())
show(m.held.numpy().sum())
show(np.sum(m.held[0].numpy()))
show(m.held + torch.ones(4))
show(m.held[0] + torch.ones(4))
show(m.held.sample() + torch.ones(4))
show(sorted(vars(m)))
show(len(list(m.buffers())))
show(hasattr(type(m), "held"))
m = copy.deepcopy(m)
other = copy.copy(m); other.held = TENSOR
m = pickle.loads(pickle.dumps(m))
m.load_state_dict(Part(True).state_dict())
m.load_state_dict(Part(True).state_dict(), assign=True)
saved = copy.deepcopy(m.state_dict()); m.to_empty(device="cpu").load_state_dict(saved); show(m.held)
show(list(torch.jit.script(m).state_dict()))
show(list(torch.jit.trace(m, torch.ones(4)).state_dict()))
ddp = nn.parallel.DistributedDataParallel(m, init_sync=False); show(len(ddp.modules_buffers))
m.eval()
m.zero_grad()
show(m.training)
torch.optim.SGD(m.parameters(), lr=1).step()
""".splitlines()
# The code around a user, one in each paragraph.
PLACES = """\
m = part
USER

def use(m):
    USER
    return m
part = use(part)

for m in [part]:
    USER

for m in nn.Sequential(part).children():
    USER

parts = dict(first=part)
m = parts["first"]
USER

class Owner(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
    def use(self):
        m = self.inner
        USER
Owner(part).use()

class Heir(Part):
    def __init__(self):
        super().__init__(True)
        m = self
        USER
part = Heir().to(device)

def hook(m, inputs):
    USER
part.register_forward_pre_hook(hook)
"""
PART = """\
class Part(nn.Module):
{constant}
    def __init__(self, flag, given=None):
        super().__init__()
        self.fc = nn.Linear(4, 4)
{constructor}

    def forward(self, x):
        x = self.fc(x)
        return {result}
"""
CALL = "show(part(torch.ones(4, device=device)))\n"


def generate(seed):
    """The files of one program. It starts in `main.py`."""
    rng = random.Random(seed)
    constructor, result = rng.choice(STRAYS)
    constant = "    held = TENSOR" if constructor == "pass" else ""
    part = PART.format(constant=constant, constructor=textwrap.indent(constructor, " " * 8), result=result)
    main = f"part = Part({rng.choice(['True', 'False', 'True, VALUE'])}).to(device)\n"
    for user in rng.sample(USERS, rng.choice([0, 1, 1, 1, 2])):
        main += rng.choice(PLACES.split("\n\n")).replace("USER", user) + "\n"
    main += CALL * (rng.random() < 0.8) + "show(list(part.state_dict()))\n"
    is_apart = rng.random() < 0.4
    files = (
        {"parts.py": part, "main.py": f"from parts import Part\n{main}"}
        if is_apart
        else {"main.py": part + main}
    )
    for name, text in files.items():
        for word, choices in (("VALUE", VALUES), ("TENSOR", TENSORS)):
            while word in text:
                text = text.replace(word, rng.choice(choices), 1)
        files[name] = text
    return files


def output_of(folder, device):
    """What the program prints, or the exception that ends it."""
    printed, modules = io.StringIO(), set(sys.modules)
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(printed))
        if device != "cpu":
            stack.enter_context(torchstray.simulate(device))
        if "Distributed" in (folder / "main.py").read_text():
            torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
            stack.callback(torch.distributed.destroy_process_group)
        sys.path.insert(0, str(folder))
        stack.callback(sys.path.remove, str(folder))
        for name in {file.stem for file in folder.glob("*.py")} - modules:
            stack.callback(sys.modules.pop, name, None)
        torch.manual_seed(0)
        try:
            runpy.run_path(str(folder / "main.py"), run_name="program")
        except Exception as error:
            return error
    return printed.getvalue()


def write(folder, files):
    folder.mkdir()
    (folder / "pyproject.toml").touch()
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def try_program(files, folder, *, unsafe=False):
    """Say what the fixes did to a program: "harmed", "kept", "unfixed", or "invalid" if it never worked."""
    before = write(folder / "before", {name: PRELUDE + text for name, text in files.items()})
    checker = Checker([str(before / name) for name in files], Workspace({}))
    checker.check()
    checker.fix(lambda: lambda finding: unsafe or finding.fix is FixSafety.SAFE)
    assert not checker.problems, checker.problems
    if not checker.fixed:
        return "unfixed"
    after = write(
        folder / "after", {name: checker.workspace.content(str(before / name)).decode() for name in files}
    )
    expected = {device: output_of(before, device) for device in ("cpu", "cuda")}
    working = [device for device, output in expected.items() if isinstance(output, str)]
    if any(output_of(after, device) != expected[device] for device in working):
        return "harmed"
    return "kept" if working else "invalid"


def try_seed(seed, *, unsafe=False):
    with tempfile.TemporaryDirectory() as folder:
        return try_program(generate(seed), Path(folder).resolve(), unsafe=unsafe)


def main(count=5_000, first=0):
    outcomes = Counter()
    for seed in range(first, first + count):
        outcomes[outcome := try_seed(seed)] += 1
        if outcome == "harmed":
            print(f"seed {seed}:", *generate(seed).values(), sep="\n")
    print(dict(outcomes))
    return int("harmed" in outcomes)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
