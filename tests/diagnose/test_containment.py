import pytest

from torchstray.analysis.provenance import ProvenanceTracker
from torchstray.diagnose.blame import held
from torchstray.diagnose.watches.live_objects import LiveObjects
from torchstray.diagnose.watches.moves import MoveWatch
from torchstray.diagnose.watches.registrations import Registrations
from torchstray.diagnose.watches.training import TrainingWatch
from torchstray.diagnose.watches.unfilled import UnfilledWatch


@pytest.mark.usefixtures("provoked_fault")
def test_a_fault_of_ours_is_said_and_the_mismatch_is_still_reported(run, monkeypatch, capsys):
    monkeypatch.setattr(held, "stray_around", lambda *_: 1 / 0)
    outcome = run("""
        model = nn.Linear(4, 4).cuda()
        model.table = torch.ones(4)
        ones() + model.table
        print("finished")
    """)
    assert (outcome.status, len(outcome.report.errors), capsys.readouterr().out) == (0, 1, "finished\n")
    assert "A fault in torchstray kept it from tracing a mismatch" in outcome.report.caveats[0]


@pytest.mark.usefixtures("provoked_fault")
@pytest.mark.parametrize(
    ("watch", "event"),
    [
        (ProvenanceTracker, "on_transfer"),
        (ProvenanceTracker, "on_host_result"),
        (LiveObjects, "on_construct"),
        (Registrations, "on_parameter"),
        (Registrations, "on_child"),
        (MoveWatch, "before_move"),
        (MoveWatch, "after_move"),
        (UnfilledWatch, "after_to_empty"),
        (TrainingWatch, "on_backward"),
        (TrainingWatch, "before_step"),
    ],
)
def test_no_watch_can_end_the_program(run, monkeypatch, capsys, watch, event):
    monkeypatch.setattr(watch, event, lambda *_: 1 / 0)
    outcome = run("""
        nn.Linear(4, 4).to_empty(device="cuda")
        model = nn.Sequential(nn.Linear(4, 4)).cuda()
        train(lambda: model(ones()).sum(), torch.optim.SGD(model.parameters()))
        print("finished")
    """)
    assert capsys.readouterr().out == "finished\n"
    assert ["ZeroDivisionError" in caveat for caveat in outcome.report.caveats] == [True]


@pytest.mark.parametrize("profile", [False, True])
def test_no_watch_calls_a_method_that_the_user_can_override(run, capsys, profile):
    outcome = run(
        """
        class Head(nn.Linear):
            def __init__(self):
                super().__init__(4, 4)
                self.table = torch.ones(4)
        methods = "parameters named_parameters modules named_modules buffers named_buffers state_dict"
        for name in f"{methods} get_submodule extra_repr __repr__ __str__ __len__ __bool__ __eq__".split():
            setattr(Head, name, lambda *_, name=name, **__: print("called", name))
        model = nn.Sequential(nn.Linear(4, 4))
        model[0] = Head()
        model.cuda()
        weights = [model[0].weight, model[0].bias]
        train(lambda: (model(ones()) + model[0].table).sum(), torch.optim.SGD(weights))
        """,
        profile=profile,
    )
    assert capsys.readouterr().out == ""
    assert [finding.path for finding in outcome.report.errors] == ["0.table"]


def test_a_weight_that_an_override_of_parameters_lists_is_not_called_untrained(run):
    outcome = run("""
        class Gate(nn.Linear):
            def __init__(self):
                super().__init__(4, 4)
                self.gains = [torch.ones(4, device="cuda", requires_grad=True)]
            def extras(self):
                return self.gains
            def parameters(self):
                return [*super().parameters(), *self.extras()]
        model = Gate().cuda()
        train(lambda: (model(ones()) * model.gains[0]).sum(), torch.optim.SGD(model.parameters()))
    """)
    assert outcome.report.findings == ()
