"""An audit with inputs."""

import functools
import gc
import itertools
import random
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import torchstray
from torchstray import audit

X = torch.ones(2, 4)


class Graded(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.harmful = torch.ones(4)
        self.scalar = torch.tensor(2.0)
        self.copied = torch.ones(4)
        self.unused = torch.ones(4)
        self.learned = torch.tensor(1.0, requires_grad=True)

    def forward(self, x):
        self.output = super().forward(x) * self.harmful * self.scalar * self.learned + self.copied.to(x)
        return self.output


def test_each_stray_is_graded_by_what_happened(verdicts):
    assert verdicts(audit(Graded(), (X,))) == {
        "error unregistered-tensor harmful",
        "note unregistered-tensor scalar",
        "note unregistered-tensor copied",
        "warning unregistered-tensor unused",
        "error unregistered-parameter learned",
    }


def test_a_model_that_is_already_on_the_device_is_tried_there():
    with torchstray.simulate():
        model = Graded().cuda()
        assert {finding.path for finding in audit(model, (X,)).errors} == {"harmful", "learned"}
        assert model.weight.is_cuda


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stale, self.by_device = None, {}

    @functools.cached_property
    def window(self):
        return torch.ones(4)

    def forward(self, x):
        if self.stale is None:
            self.stale = torch.ones(4, device=x.device)
        if x.device not in self.by_device:
            self.by_device[x.device] = torch.ones(4, device=x.device)
        return x * self.stale * self.by_device[x.device] * self.window


def test_caches_that_a_call_before_the_move_would_fill(verdicts):
    model = Caching()
    assert verdicts(audit(model, (X,))) == {"error stale-cache stale", "error stale-cache window"}
    assert (model.stale, model.by_device, "window" in vars(model)) == (None, {}, False)


def test_a_layer_that_only_the_first_call_builds():
    class Model(nn.Module):
        def forward(self, x):
            if not hasattr(self, "head"):
                self.head = nn.Linear(4, 2)
            return self.head(x)

    assert [finding.rule for finding in audit(Model(), (X,)).errors] == ["module-in-forward"]


def test_strays_that_keep_their_dtype(verdicts):
    class Model(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.offset = torch.ones(4)
            self.speeds = torch.ones(4)

        def forward(self, x):
            angles = self.speeds.to(x.device).cos().to(x.dtype)
            return super().forward(x * angles + self.offset.to(x.device))

    assert audit(Model(), (X,)).ok
    assert verdicts(audit(Model(), (X,), dtype=torch.bfloat16)) == {
        "error unregistered-tensor offset",
        "note unregistered-tensor speeds",
    }


def test_no_arguments_named_ones_and_lengths_that_stay_on_the_cpu():
    class Packing(nn.Module):
        def forward(self, batch=None, lengths=None):
            return batch and nn.utils.rnn.pack_padded_sequence(batch["x"], lengths).data

    assert "Trial run:" in audit(Packing(), ()).summary
    assert audit(Packing(), kwargs={"batch": {"x": X}, "lengths": torch.tensor([2, 2, 1, 1])}).findings == ()


def test_weights_that_the_optimizer_lacks_are_an_error_unless_they_were_loaded(verdicts):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model[1].parameters())
    assert verdicts(audit(model, (X,), optimizer=optimizer)) == {"error untrained-parameter 0"}
    assert (
        verdicts(audit(model, (X,), optimizer=[optimizer, torch.optim.SGD(model[0].parameters())])) == set()
    )
    model.load_state_dict(model.state_dict())
    assert verdicts(audit(model, (X,), optimizer=optimizer)) == {"note untrained-parameter 0"}
    model[1] = nn.Linear(4, 4)
    assert "stale-optimizer" in {f.rule for f in audit(model, (X,), optimizer=optimizer).errors}


class Restless(nn.Module):
    """It changes all that it can reach, and `deepcopy` refuses it."""

    calls = 0

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.scaled = nn.Parameter(torch.ones(4)).exp()
        self.total, self.log, self.array = torch.zeros(()), [], np.zeros(1)
        self.lock, self.generator = threading.Lock(), torch.Generator()
        self.fail_at = None
        seen = 0

        def count():
            nonlocal seen
            seen += 1
            return seen

        self.count = count

    def forward(self, x):
        type(self).calls += 1
        self.total += (
            self.count() + random.random() + np.random.rand() + torch.rand((), generator=self.generator)
        )
        self.array += 1
        self.log.append(x)
        self.body[0].bias.requires_grad_(False)
        output = self.body(x.mul_(2)) * self.scaled
        self.eval()
        if x.device.type == self.fail_at:
            raise KeyError("unrelated")
        return output


def fingerprint(model, optimizer, batch):
    return repr(
        [
            [
                (name, id(p), p.data_ptr(), p.tolist(), p.grad, p.requires_grad)
                for name, p in model.named_parameters()
            ],
            [model.state_dict(), optimizer.state_dict(), batch, model.training],
            [model.total, model.log, model.array, model.calls, model.count.__closure__[0].cell_contents],
            [torch.get_rng_state().tolist(), model.generator.get_state().tolist()],
            [random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]],
        ]
    )


@pytest.mark.parametrize(
    ("device", "fail_at"), [("cuda", None), ("xla", None), ("cuda", "cuda"), ("cuda", "cpu")]
)
def test_everything_is_as_it_was_afterwards(device, fail_at):
    model, batch = Restless(), torch.rand(2, 4)
    optimizer = torch.optim.Adam(model.parameters())
    model.body(batch).sum().backward()
    optimizer.step()
    pending = (model.body(batch) * model.scaled).sum()
    model.fail_at, before = fail_at, fingerprint(model, optimizer, batch)
    if fail_at == "cpu":
        with pytest.raises(ValueError, match=r"fails on the CPU too\. KeyError"):
            audit(model, (batch,), optimizer=optimizer)
    else:
        report = audit(model, (batch,), optimizer=optimizer, device=device, dtype=torch.float64)
        assert any("stopped early" in caveat for caveat in report.caveats) == bool(fail_at)
        assert "scaled" in {finding.path for finding in report.errors}
    assert fingerprint(model, optimizer, batch) == before
    pending.backward()


def test_inputs_that_do_not_fit_are_no_stray():
    with pytest.raises(ValueError, match=r"fails on the CPU too\. RuntimeError: mat1 and mat2 shapes"):
        audit(nn.Linear(3, 3), (X,))


def test_a_lazy_layer_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    assert audit(model).findings == audit(model, (X,)).findings == ()
    assert model[0].has_uninitialized_params()
    assert model(torch.ones(2, 7)).shape == (2, 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "caveat"),
    [
        (lambda: torch.compile(nn.Linear(4, 4), backend="eager"), "torch.compile"),
        (lambda: nn.Sequential(torch.compile(nn.Linear(4, 4), backend="eager")), ""),
        (lambda: nn.Linear(4, 4, device="meta"), "is on meta"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), ""),
        (lambda: nn.utils.weight_norm(nn.Linear(4, 4)), ""),
        (lambda: torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4))), "quantized"),
    ],
)
def test_unusual_modules_are_audited_or_named_as_skipped(build, caveat):
    assert audit(build()).findings == ()
    report = audit(build(), (X,))
    refused = ["unsupported-operation"] if caveat == "quantized" else []  # CUDA has no kernel for it.
    assert [finding.rule for finding in report.findings] == refused
    assert caveat in " ".join(report.caveats)


def test_sparse_and_quantized_strays(verdicts):
    class Graphs(nn.Module):
        def __init__(self):
            super().__init__()
            self.registered = nn.Buffer(torch.eye(2).to_sparse())
            self.adjacency = torch.eye(2).to_sparse()
            self.codes = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)

        def forward(self, x):
            return self.adjacency @ (self.registered @ x)

    expected = {"error unregistered-tensor adjacency", "warning unregistered-tensor codes"}
    assert verdicts(audit(Graphs(), (X,))) == expected


def test_the_summary_says_what_ran():
    model = nn.Linear(4, 4)
    report = audit(model, (X,), optimizer=torch.optim.SGD(model.parameters()), dtype=torch.float64)
    assert "Trial run: move, cast, forward" in report.summary
    assert audit(nn.ReLU(), (X,)).summary.endswith("Trial run: move, forward.")


def test_the_model_is_freed_without_the_cycle_collector():
    model = Graded()
    audit(model, (X,))
    gc.disable()
    try:
        report, alive = audit(model, (X,)), weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()
    assert report.errors


def test_a_call_that_fails_after_eval_is_a_caveat():
    class TrainingOnly(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [nn.Dropout()]

        def forward(self, x):
            if not self.training:
                raise ValueError("inference needs a prompt")
            return self.layers[0](x)

    caveats = audit(TrainingOnly(), torch.ones(2)).caveats
    assert any("after `eval()` failed" in each and "needs a prompt" in each for each in caveats)


class Scheduled(nn.Module):
    def __init__(self, schedule):
        super().__init__()
        self.parts = {"schedule": schedule}

    def forward(self, x):
        next(self.parts["schedule"])
        return x


COPIES_ITERTOOLS = pytest.mark.skipif(sys.version_info >= (3, 14), reason="this Python cannot copy them")


@pytest.mark.parametrize(
    "make",
    [
        lambda: iter(range(9)),
        pytest.param(itertools.count, marks=COPIES_ITERTOOLS),
        pytest.param(lambda: itertools.cycle([3, 4, 5]), marks=COPIES_ITERTOOLS),
        pytest.param(lambda: enumerate(itertools.chain([1], itertools.repeat(2))), marks=COPIES_ITERTOOLS),
        lambda: map(float, [1, 2, 3, 4, 5]),
    ],
)
def test_an_iterator_is_not_advanced(make):
    schedule, expected = make(), make()
    assert next(schedule) == next(expected)
    model = Scheduled(schedule)
    assert not any("advanced" in each for each in audit(model, torch.ones(2)).caveats)
    assert model.parts["schedule"] is schedule
    assert list(itertools.islice(schedule, 4)) == list(itertools.islice(expected, 4))


def test_a_generator_which_cannot_be_wound_back_is_a_caveat():
    report = audit(Scheduled(step for step in range(9)), torch.ones(2))
    assert any("`parts['schedule']` cannot be copied" in each for each in report.caveats)
