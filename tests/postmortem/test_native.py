"""`run --device native`, and the post-mortem in an ordinary run."""

import torch
from click.testing import CliRunner

from torchstray.cli import main

HIDDEN = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)
            {}
        def forward(self, x):
            return {}
    device = {device!r}
    model = Net().to(device)
    train(lambda: model(torch.ones(2, 4, device=device)).sum(), torch.optim.SGD(model.parameters(), 0.1))
"""


def test_a_real_error_is_explained_and_ends_the_run(as_marked, device, capsys):
    stray = "self.eye = torch.eye(4)  # error: unregistered-tensor eye"
    (finding,) = as_marked(
        HIDDEN.format(stray, "torch.cat([x, self.eye])", device=device), 1, device="native"
    )
    assert finding.message.startswith(f"`eye` stayed on cpu when Net moved to {device}")
    assert "torchstray: error[unregistered-tensor]" in capsys.readouterr().err


def test_the_optimizer_watch_finds_a_tensor_that_is_never_trained(as_marked, device):
    stray = "self.w = torch.ones(4, device=device, requires_grad=True)  # error: unregistered-parameter w"
    as_marked(HIDDEN.format(stray, "self.fc(x) * self.w", device=device), device="native")


def test_a_layer_that_is_built_and_moved_in_every_call(as_marked, device):
    forward = "nn.Linear(4, 4).to(x.device)(self.fc(x))  # error: module-in-forward"
    as_marked(HIDDEN.format("", forward, device=device), device="native")


def test_an_optimizer_that_was_built_before_a_move_replaced_its_parameters(run, device):
    source = HIDDEN.format("", "self.fc(x)", device=device).replace("Net().to(device)", "Net()")
    source = source.replace(
        "    train(", "    optimizer = torch.optim.SGD(model.parameters(), 0.1)\n    train("
    )
    source = source.replace("lambda: model(", "lambda: model.to(device)(").replace(
        ".sum(), torch.optim.SGD(model.parameters(), 0.1))", ".sum(), optimizer)"
    )
    assert [finding.rule for finding in run(source, device="native").report.errors] == ["stale-optimizer"]


def test_a_tie_that_the_move_splits(run):
    tied = "self.out = nn.Linear(4, 4); self.out.weight = self.fc.weight"
    outcome = run(HIDDEN.format(tied, "self.out(self.fc(x))", device="meta"), device="native")
    assert [finding.rule for finding in outcome.report.errors] == ["split-tie"]


def test_the_summary_says_what_ran(run, device):
    outcome = run(HIDDEN.format("", "self.fc(x)", device=device), device="native", steps=2)
    place = {"meta": "meta", "xla": "xla:0"}[device]
    assert outcome.report.summary == (
        f"Ran 2 optimizer steps and 2 backward passes on {place}, with nothing simulated."
    )
    assert outcome.report.caveats == ("Stopped by --steps, so the rest of the program did not run.",)
    assert (outcome.report.findings, outcome.status) == ((), 0)


def test_nothing_is_simulated_or_left_patched(run):
    before = torch.autograd._engine_run_backward, torch.nn.Module._apply
    outcome = run(f"assert torch.cuda.is_available() is {torch.cuda.is_available()}", device="native")
    assert (outcome.report.findings, outcome.status) == ((), 0)
    assert (torch.autograd._engine_run_backward, torch.nn.Module._apply) == before


def test_a_count_of_gpus_is_refused():
    result = CliRunner().invoke(main, ["run", "--device", "native", "--gpus", "2", __file__])
    assert result.exit_code == 2
    assert "--device native simulates none" in result.output


def test_a_simulated_run_explains_an_attribute_left_on_meta(as_marked):
    source = """
        class Rotary(nn.Module):
            def __init__(self):
                super().__init__()
                self.fc = nn.Linear(4, 4)
                self.angles = torch.arange(4.0)  # error: meta-leftover angles
            def forward(self, x):
                return self.fc(x) * self.angles.cos()
        with torch.device("meta"):
            model = Rotary()
        model.load_state_dict(Rotary().state_dict(), assign=True)
        model.cuda()(ones())
    """
    as_marked(source, status=1)
