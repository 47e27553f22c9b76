"""What `forward` assigns under DataParallel."""

import textwrap

import pytest
from torch import nn

PROGRAM = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
{}
    def forward(self, x):
{}
        return super().forward(x)
model = nn.DataParallel(Net()).cuda()
for _ in range(2):
    model(ones())
{}
"""


def program(init, forward, after=""):
    return PROGRAM.format(*(textwrap.indent(each, " " * 8) for each in (init, forward)), after)


@pytest.mark.parametrize(
    ("init", "forward"),
    [
        ("self.calls = 0  # error: replica-write calls", "self.calls += 1"),
        (
            "self.register_buffer('mean', torch.zeros(4))",
            "self.mean = 0.9 * self.mean + x.mean(0)  # error: replica-write mean",
        ),
        (
            "self.mean = None",
            "self.mean = x if self.mean is None else self.mean / 2 + x  # error: replica-write mean",
        ),
        ("self.last = 0", "step = x - self.last\nself.last = x  # error: replica-write last"),
        (
            "self.ready = False",
            "if not self.ready:\n    self.bias.data.copy_(x[0])\n"
            "    self.ready = True  # error: replica-write ready",
        ),
    ],
)
def test_state_that_is_lost_at_each_call(as_marked, init, forward):
    as_marked(program(init, forward, "getattr(model.module, 'calls', None)"), gpus=2)


@pytest.mark.parametrize(
    ("init", "forward"),
    [("self.total = 0", "self.total += 1"), ("self.total = 0", "self.total = self.total + 1")],
)
def test_the_help_keeps_the_state(run, capsys, init, forward):
    (finding,) = run(program(init, forward), gpus=2).report.errors
    init, *update = finding.help.splitlines()
    assert run(program(init, "".join(update) or forward, "print(int(model.module.total))"), gpus=2).report.ok
    assert capsys.readouterr().out == "2\n"


def test_a_side_result_that_is_read_from_the_model(as_marked):
    source = program(
        "self.aux = 0", "self.aux = x.sum()  # error: replica-write aux", "print(model.module.aux)"
    )
    as_marked(source, gpus=2)


@pytest.mark.parametrize(
    ("init", "forward", "after"),
    [
        ("self.scratch = None", "self.scratch = x * 2\nx = x + self.scratch", ""),
        ("self.table = torch.ones(4)", "self.table = self.table.to(x.device)\nx = x + self.table", ""),
        ("self.register_buffer('calls', torch.zeros(1))", "self.calls += 1", "print(model.module.calls)"),
        (
            "self.length, self.mask = 0, None",
            "if len(x) > self.length:\n    self.length, self.mask = len(x), x > 0\nx = x * self.mask",
            "",
        ),
        ("self.total = 0", "self.total = 0\nself.total += x.sum()", ""),
        ("self.mask = None", "mask = self.mask\nif mask is None:\n    mask = self.mask = x > 0", ""),
        ("self.is_flat = False", "was_flat, self.is_flat = self.is_flat, True", ""),
    ],
    ids=["scratch", "move", "in place", "cache", "sum", "cache in a variable", "flag"],
)
def test_a_write_that_may_be_lost(as_marked, init, forward, after):
    as_marked(program(init, forward, after), gpus=2)
    assert "__getattribute__" not in vars(nn.Module)


def test_one_gpu_has_no_replicas(as_marked):
    as_marked(program("self.calls = 0", "self.calls += 1"))
