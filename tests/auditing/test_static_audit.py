"""An audit without inputs."""

import inspect

import pytest
import torch
from torch import nn

import torchstray
from torchstray import audit


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.constant = torch.ones(4)
        self.trainable = torch.ones(4, requires_grad=True)
        self.layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
        self.activations = [nn.ReLU()]
        self.drops = [nn.Dropout()]
        self.order = [self.stem, self.stem.weight]


MIXED = {
    "warning unregistered-tensor constant",
    "error unregistered-parameter trainable",
    "error unregistered-module layers[0]",
    "warning unregistered-module drops[0]",
}


def test_weights_are_errors_and_other_strays_warnings(verdicts):
    report = audit(Mixed())
    assert verdicts(report) == MIXED
    assert not report.ok
    with pytest.raises(torchstray.StrayError, match="trainable"):
        report.raise_for_errors()


def test_findings_point_at_the_lines_that_assign():
    lines, first = inspect.getsourcelines(Mixed)
    for finding in audit(Mixed()).findings:
        assert finding.file == __file__
        assert f"self.{finding.path.partition('[')[0]} = " in lines[finding.line - first]


def test_a_model_on_meta_needs_no_memory(verdicts):
    with torch.device("meta"):
        model = Mixed()
        model.stem = nn.Linear(2**18, 2**18)
        model.order = []
    assert verdicts(audit(model)) == MIXED


def test_a_model_that_is_partly_on_meta(verdicts):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False, device="meta"))
    assert verdicts(audit(model)) == {"error meta-leftover 1.weight"}


class Carried(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept, self.forgotten = [torch.ones(4)], torch.ones(4)
        self.prior = torch.distributions.Normal(torch.zeros(4), torch.ones(4))
        self.table = nn.Buffer(torch.ones(4))
        self.alias = self.table

    def _apply(self, fn, recurse=True):
        super()._apply(fn, recurse)
        self.kept = [fn(tensor) for tensor in self.kept]
        self.prior = torch.distributions.Normal(fn(self.prior.loc), fn(self.prior.scale))
        self.alias = self.table
        return self


@pytest.mark.parametrize("device", ["cuda", "xla"])
def test_an_override_of_apply_is_honoured_and_undone(verdicts, device):
    model = nn.Sequential(nn.Linear(4, 4), Carried())
    before = model[0].weight, model[1].kept, model[1].table, model[1].prior
    assert verdicts(audit(model, device=device)) == {"warning unregistered-tensor 1.forgotten"}
    after = model[0].weight, model[1].kept, model[1].table, model[1].prior
    assert list(map(id, after)) == list(map(id, before))


class OwnTo(nn.Module):
    def __init__(self):
        super().__init__()
        self.grid = torch.ones(4)

    def to(self, device):
        self.grid = self.grid.to(device)
        return super().to(device)


def test_an_override_of_to_counts_only_at_the_root(verdicts):
    assert verdicts(audit(OwnTo())) == set()
    assert verdicts(audit(nn.Sequential(OwnTo()))) == {"warning bypassed-to 0.grid"}


def test_an_override_that_fails_is_named():
    class Broken(OwnTo):
        def to(self, device):
            raise OSError("no driver")

    assert "OSError: no driver" in audit(Broken()).caveats[0]


def test_ties_depend_on_the_device(verdicts):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LSTM(4, 4))
    model[1].weight = model[0].weight
    assert verdicts(audit(model)) == set()
    assert verdicts(audit(model, device="xla")) == {"error split-tie 1.weight"}


def test_weights_registered_by_hand_train_on_cuda_alone(verdicts):
    model = nn.Module()
    model.heads = [nn.Linear(4, 4, bias=False)]
    model.head = model.heads[0].weight
    assert verdicts(audit(model)) == {"warning unregistered-module heads[0]"}
    assert verdicts(audit(model, device="xla")) == {"error unregistered-module heads[0]"}


def test_an_optimizer_with_state_and_one_that_xla_would_orphan(verdicts):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    assert verdicts(audit(model, optimizer=optimizer)) == set()
    assert verdicts(audit(model, optimizer=optimizer, device="xla")) == {"error stale-optimizer weight"}
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    assert verdicts(audit(model, optimizer=optimizer)) == {"warning stale-optimizer None"}


def test_a_model_that_is_already_on_the_device():
    model = nn.Linear(4, 4)
    model.left, model.taken = torch.ones(4), torch.ones(4)
    with torchstray.simulate():
        model.cuda().taken = model.taken.cuda()
        assert [f.message for f in audit(model).findings] == ["`left` is on cpu, while Linear is on cuda:0"]


def test_every_block_is_marked_in_the_picture_and_reported_once():
    report = audit(nn.Sequential(OwnTo(), nn.ReLU(), OwnTo()))
    marked = [
        [(leaf.name, leaf.kind, leaf.findings) for leaf in block.children] for block in report.tree.children
    ]
    assert marked == [[("grid", "Tensor(4)", report.findings)], [], [("grid", "Tensor(4)", report.findings)]]


def test_an_ignore_comment_silences_a_finding():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.ones(4)  # torchstray: ignore[unregistered-tensor]

    assert audit(Model()).findings == ()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: audit(nn.Linear), TypeError, "call the class"),
        (lambda: audit([]), TypeError, "not list"),
        (lambda: audit(nn.ReLU(), {"x": 1}), TypeError, "kwargs="),
        (lambda: audit(nn.ReLU(), optimizer="adam"), TypeError, "optimizer must be"),
        (lambda: audit(nn.ReLU(), device="tpu"), ValueError, "Choose from: cuda, xla"),
        (lambda: audit(nn.ReLU(), dtype=torch.int8), TypeError, "floating-point"),
    ],
)
def test_a_wrong_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
