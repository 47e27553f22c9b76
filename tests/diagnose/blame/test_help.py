"""Each program has one fault. It gets one error, on the marked line, and pasting the help removes it."""

import textwrap

import pytest

from tests.inline_programs import pasted

SET_UP = """\
import io
import numpy as np
from torch.utils.data import DataLoader, TensorDataset
where = torch.device("cuda", torch.cuda.device_count() - 1)
net = nn.Linear(4, 4)
"""
PROGRAMS = {
    "an unmoved prompt in a sampling loop": """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.words, self.places = nn.Embedding(9, 9), nn.Embedding(9, 9)
            def forward(self, ids):
                device = ids.device
                return self.places(torch.arange(len(ids), device=device)) + self.words(ids)
        def sample(model):
            ids = torch.tensor([1, 2])  # <-
            for _ in range(2):
                ids = torch.cat([ids, model(ids)[-1:].argmax(1)])
        sample(Model().to(where))
    """,
    "a whole batch": """
        net.to(where)
        for x, y in DataLoader(TensorDataset(torch.ones(2, 4), torch.ones(2, 4))):  # <-
            F.mse_loss(net(x), y)
    """,
    "a temporary": """
        torch.cat([net.to(where).weight, torch.zeros(1, 4)])  # <-
    """,
    "a running total": """
        total = torch.zeros(4)  # <-
        total = total + net.to(where).bias
    """,
    "a mask in a gradient hook": """
        def masked(keep):
            return lambda gradient: gradient * keep
        net.weight.register_hook(masked(torch.ones(4, 4).triu()))  # <-
        net.to(where).weight.sum().backward()
    """,
    "an optimizer's own attribute": """
        class Lookahead(torch.optim.SGD):
            def __init__(self, weights):
                super().__init__(weights)
                self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]  # <-
            def step(self):
                self.slow[0].lerp_(self.param_groups[0]["params"][0].detach(), 0.5)
        optimizer = Lookahead(net.parameters())
        net.to(where)
        optimizer.step()
    """,
    "a snapshot on the CPU": """
        optimizer = torch.optim.Adam(net.to(where).parameters())
        for epoch in range(2):
            train(lambda: net(torch.ones(4, device=where)).sum(), optimizer, 1)
            torch.save(net.cpu().state_dict(), io.BytesIO())  # <-
    """,
    "an export that shares a layer": """
        model = nn.Sequential(net, nn.Linear(4, 4)).to(where)
        exported = nn.Sequential(net).to("cpu")  # <-
        model(torch.ones(4, device=where))
    """,
    "a module that is built from a checkpoint": """
        losses = {}
        for name, weight in {"main": torch.ones(4)}.items():
            losses[name] = nn.NLLLoss(weight)  # <-
        losses["main"](torch.ones(4, device=where), torch.tensor(0, device=where))
    """,
    "a bare cuda beside a second GPU": """
        def shifted(x):
            shift = torch.eye(4) * 2
            shift = shift.cuda()  # <-
            return x + shift.exp()
        shifted(net.to(where).weight)
    """,
    "pinning what is on the device": """
        data = TensorDataset(torch.ones(2, 4, device=where))
        loader = DataLoader(data, pin_memory=True)  # <-
        for (x,) in loader:
            net.to(where)(x)
    """,
    "a list for NumPy": """
        losses = [net.to(where).bias.detach().sum()]
        np.array(losses)  # <-
    """,
    "a result for NumPy": """
        (net.to(where).bias.detach() * 2).numpy()  # <-
    """,
    "a device that was chosen on purpose": """
        class Coin(nn.Module):
            def __init__(self):
                super().__init__()
                self.device = torch.device("cpu")
            def forward(self, x):
                return x * torch.rand(4, device=self.device)  # <-
        Coin()(torch.ones(4, device=where))
    """,
    "a stray with a long definition": f"""
        net.scale = torch.tensor([1.0, 2, 3, 4]){" * 1.0000001" * 20}  # <-
        net.to(where).bias * net.scale
    """,
    "strays in a list": """
        class Taps(nn.Module):
            def __init__(self):
                super().__init__()
                self.taps = [torch.ones(4), torch.ones(4)]  # <-
            def forward(self, x):
                return x * self.taps[0] * self.taps[1]
        Taps().to(where)(torch.ones(4, device=where))
    """,
    "a parameter whose move is thrown away": """
        net.bias.to(where)  # <-
        net.bias + torch.ones(4, device=where)
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_help_removes_the_fault(name, run, tmp_path):
    source = SET_UP + textwrap.dedent(PROGRAMS[name])
    gpus = 2 if "GPU" in name else 1
    (finding,) = run(source, gpus=gpus).report.at_least("warning")
    lines = (tmp_path / "train.py").read_text().splitlines()
    assert lines[finding.line - 1].endswith("# <-"), finding
    mended = run(pasted(source, finding), gpus=gpus)
    assert (mended.status, list(mended.report.at_least("warning"))) == (0, []), finding.help


@pytest.mark.parametrize(
    ("program", "setting"),
    [
        (
            """
            torch.save(torch.get_rng_state(), file := io.BytesIO())
            saved = torch.load(io.BytesIO(file.getvalue()), map_location=where)
            torch.set_rng_state(saved)
            """,
            "`map_location=where` at train.py",
        ),
        (
            """
            torch.set_default_device(where)
            list(DataLoader(range(4), shuffle=True))
            """,
            "`torch.set_default_device(where)` at train.py",
        ),
        (
            """
            class Scale(nn.Linear):
                def forward(self, x):
                    return x * self.scale
            model = Scale(4, 4).cuda()
            model.scale = ones(4)
            nn.DataParallel(model)(ones())
            """,
            "DataParallel",
        ),
    ],
)
def test_the_setting_behind_a_fault_is_named(program, setting, run):
    (finding,) = run(SET_UP + textwrap.dedent(program), gpus=2).report.at_least("warning")
    assert setting in finding.detail


def test_a_list_is_blamed_where_it_is_made_and_not_where_an_override_moves_it(as_marked):
    as_marked("""
        class Experts(nn.Module):
            def __init__(self):
                super().__init__()
                self.experts = [nn.Linear(4, 4)]  # error: unregistered-module experts[0]
            def to(self, device):
                self.experts = [expert.to(device) for expert in self.experts]
                return self
        model = Experts().to("cuda")
        model.experts[0](ones()).sum().backward()
    """)


def test_a_cache_of_an_earlier_input_is_not_taken_for_an_input(as_marked):
    as_marked("""
        class Centre(nn.Module):
            mean = None
            def forward(self, x):
                if self.mean is None:
                    self.mean = x.mean(0)  # error: stale-cache mean
                return x - self.mean
        model = Centre()
        model(torch.ones(2, 4))
        model.cuda()(ones())
    """)
