"""A fault that the project never runs into is a note, and one that it may run into is a warning."""

import pytest

NET = """
import torch
from torch import nn
class Net({base}):
    def __init__(self, width, noisy=False, mode="plain"):
        super().__init__()
        self.noisy = noisy
        self.mode = mode
        self.fc = nn.Linear(4, 4)
    def forward(self, x):
{forward}
        return self.fc(x)
    def sample(self):
        return self._draw()
    def _draw(self):
        return self.fc({drawn})
"""
OTHER = "from torch import nn\nclass Other(nn.Module): pass"
TRAIN = "from net import Net\nmodel = {built}\nmodel.to('cuda')\n"
FAULT = "x = self.fc(torch.randn(3, 4))"


@pytest.fixture
def findings(check):
    def findings(forward="pass", drawn="self.fc.weight", built="Net(4)", base="nn.Module", more=None):
        body = "\n".join(" " * 8 + line for line in forward.splitlines())
        files = {
            "pyproject.toml": "",
            "net.py": NET.format(base=base, forward=body, drawn=drawn),
            "other.py": OTHER,
            "train.py": TRAIN.format(built=built),
        }
        checker = check(files | (more or {}), "net.py", "other.py", "train.py")
        return [each.finding for each in checker.diagnostics]

    return findings


def test_a_method_that_only_an_uncalled_method_calls(findings):
    (finding,) = findings(drawn="torch.randn(3, 4)")
    assert (finding.severity, finding.fix) == ("note", None)
    assert finding.detail.endswith("Nothing that the project runs calls `_draw`.")


@pytest.mark.parametrize(
    "project",
    [
        {"forward": "self.sample()"},
        {"more": {"show.py": "def show(model):\n    return model.sample()"}},
        {"more": {"show.py": "getattr(model, 'sample')()"}},
        {"more": {"show.py": '""">>> model.sample()"""'}},
        {"more": {"README.md": "images = model.sample()"}},
        {"forward": "getattr(self, f'{self.mode}ple')()"},
        {"base": "nn.Module, library.Hooks"},
    ],
    ids=str,
)
def test_a_method_that_may_be_called(findings, project):
    assert [each.severity for each in findings(drawn="torch.randn(3, 4)", **project)] == ["error"]


@pytest.mark.parametrize(
    ("forward", "built", "option"),
    [
        (f"if self.noisy:\n    {FAULT}", "Net(4)", "noisy"),
        (f"if self.noisy:\n    {FAULT}", "Net(4, noisy=False)", "noisy"),
        (f"if not self.noisy:\n    {FAULT}", "Net(4, True)", "noisy"),
        (f"if not self.noisy:\n    return x\n{FAULT}", "Net(4)", "noisy"),
        (f"if self.training and self.mode in ('a', 'b'):\n    {FAULT}", "Net(4, mode='c')", "mode"),
        (f"if self.noisy:\n    {FAULT}", "Net(**settings)", "noisy"),
    ],
)
def test_an_option_that_is_never_set(findings, forward, built, option):
    (finding,) = findings(forward, built=built)
    assert finding.severity == "note"
    assert f"It depends on `{option}`" in finding.detail


@pytest.mark.parametrize(
    ("built", "more"),
    [
        ("Net(4, noisy=arguments.noise)", {}),
        ("Net(*arguments)", {}),
        ("Net(**settings)", {"settings.yaml": "noisy: true"}),
        ("Net(**vars(arguments))", {"flags.py": "parser.add_argument('--noisy')"}),
        ("Net(4)", {"settings.yaml": "type: Net\nnoisy: true"}),
        ("Net(4)", {"tune.py": "model.noisy = True"}),
        ("Net(4)", {"tune.py": "build = Net\nbuild(4, True)"}),
        ("Net(4)", {"tune.py": "from net import Net as Model\nModel(4, noisy=True)"}),
        ("Net(4)", {"tune.py": "class Loud(Net):\n    def __init__(self):\n        super().__init__(4, 1)"}),
        ("Net(4)", {"tune.py": "def build(loud=False):\n    return Net(4, loud)\nbuild(True)"}),
    ],
    ids=str,
)
def test_an_option_that_may_be_set(findings, built, more):
    found = findings(f"if self.noisy:\n    {FAULT}", built=built, more=more)
    assert [each.severity for each in found] == ["warning"]
    assert "It is met only if `self.noisy`." in found[0].detail


@pytest.mark.parametrize(
    ("forward", "built"),
    [
        (f"if self.noisy:\n    {FAULT}", "Net(4, noisy=True)"),
        (f"if self.noisy:\n    {FAULT}", "Net(4, True)"),
        (f"if not self.training:\n    {FAULT}", "Net(4)"),
        ("z = torch.ones(3, 4)\nx = self.fc(z) if self.noisy else self.fc(-z)", "Net(4, flags.noisy)"),
    ],
)
def test_a_condition_that_is_sure_to_be_met(findings, forward, built):
    assert [each.severity for each in findings(forward, built=built)] == ["error"]


def test_one_use_that_runs_is_enough(findings):
    made = "noise = torch.randn(3, 4)\nif self.noisy:\n    x = self.fc(noise)"
    assert [each.severity for each in findings(made)] == ["note"]
    assert [each.severity for each in findings(f"{made}\nx = self.fc(noise)")] == ["error"]


def test_one_assignment_that_runs_is_enough(findings):
    table = """
import torch
class Table(torch.nn.Module):
    def __init__(self, blank=False):
        super().__init__()
        if blank:
            self.table = torch.zeros(4)
        else:
            self.table = {otherwise}
    def forward(self, x):
        return x + self.table
"""
    for otherwise, severity in (("torch.ones(4)", "error"), ("torch.nn.Parameter(torch.ones(4))", "note")):
        found = findings(more={"other.py": table.format(otherwise=otherwise)})
        assert [each.severity for each in found] == [severity]


def test_a_single_file_does_not_show_its_callers(lint):
    source = NET.format(base="nn.Module", forward="", drawn="torch.randn(3, 4)") + "Net(4).to('cuda')"
    assert [each.severity for each in lint(source).findings] == ["error"]


def test_torchs_own_layers_call_no_hooks(findings):
    assert [each.severity for each in findings(drawn="torch.randn(3, 4)", base="nn.Sequential")] == ["note"]


SPARE = """
import torch
from torch import nn
class Used(nn.Module): pass
{decorator}
class Spare(nn.Module):
    def __init__(self):
        super(Spare, self).__init__()
        self.fc = nn.Linear(4, 4)
    def forward(self, x):
        return self.fc(torch.randn(3, 4))
"""


@pytest.mark.parametrize(
    ("decorator", "more", "severity"),
    [
        ("", {}, "note"),
        ("@registry.add", {}, "error"),
        ("", {"api.py": "from layers import *"}, "error"),
        ("", {"api.py": "import layers\nmodel = getattr(layers, name)()"}, "error"),
        ("", {"api.py": "from layers import Spare"}, "error"),
        ("", {"job.yaml": "model: layers.Spare"}, "error"),
        ("", {"train.py": "model = load(name).to('cuda')"}, "error"),
    ],
    ids=str,
)
def test_a_module_that_nothing_names(check, decorator, more, severity):
    files = {
        "pyproject.toml": "",
        "layers.py": SPARE.format(decorator=decorator),
        "other.py": OTHER,
        "train.py": "from layers import Used\nmodel = Used().to('cuda')",
    }
    checker = check(files | more, "layers.py", "other.py", "train.py")
    assert [each.finding.severity for each in checker.diagnostics] == [severity]


HELPER = """
import torch
from torch import nn
class Scorer:
    def __init__(self, weight):
        self.criterion = nn.NLLLoss(weight=weight)
    def score(self, output, target):
        return self.criterion(output, target)
class Net(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.loss = Scorer({weight})
    def forward(self, x, target):
        return self.loss.score(self.fc(x), target)
model = Net(load()).to("cuda")
"""


@pytest.mark.parametrize(("weight", "severity"), [("", "warning"), (".to(config['device'])", "note")])
def test_a_loss_in_a_helper_is_where_its_weights_were_put(check, weight, severity):
    checker = check({"net.py": HELPER.format(weight=f"torch.ones(4){weight}")}, "net.py")
    assert [each.finding.severity for each in checker.diagnostics] == [severity]


MARGIN = """
import torch
class Margin(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.center = torch.zeros(4, requires_grad=True{device})
    def forward(self, x: torch.Tensor):
        return x - self.center
"""
OWN_OPTIMIZER = (
    "class Dual(torch.optim.Optimizer):\n    def __init__(self, loss):\n        self.c = loss.center\n"
)


@pytest.mark.parametrize(
    ("device", "train", "severity"),
    [
        (", device=device", OWN_OPTIMIZER, "note"),
        (", device=device", "torch.optim.SGD([loss.center], lr=1)", "note"),
        (", device=device", "groups = [{'params': loss.center}]  # for the optimizer", "note"),
        (", device=device", "torch.optim.SGD(loss.parameters(), lr=1)", "error"),
        ("", OWN_OPTIMIZER, "error"),
    ],
)
def test_a_tensor_that_an_optimizer_gets_by_name(check, device, train, severity):
    checker = check({"loss.py": MARGIN.format(device=device), "train.py": train}, "loss.py", "train.py")
    assert [each.finding.severity for each in checker.diagnostics] == [severity]


@pytest.mark.parametrize(("value", "severity"), [("tensors[0]", "note"), ("torch.ones(4)", "error")])
def test_a_module_that_only_carries_tensors(findings, value, severity):
    state = f"""
import torch
class State(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.register_buffer("first", {value})
    def forward(self, x):
        return x * self.first
class Gate(torch.nn.Module):
    def forward(self, x):
        return State(load())(x)
"""
    assert [each.severity for each in findings(more={"other.py": state})] == [severity]
