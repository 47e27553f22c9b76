"""There is no GPU here, so CUDA's errors come from a bare simulation, which records nothing for blame."""

import pytest

from torchstray.devices.simulation import Simulation
from torchstray.postmortem import annotate

MODEL = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(4, 4, 1)
            self.scale = torch.tensor(2.0)
            self.table = torch.ones(4, 4, 4)  # unregistered-tensor table
        def forward(self, x):
            {}
    Net().cuda()(torch.ones(4, 4, 4, device="cuda"))
"""


@pytest.mark.parametrize(
    "use",
    [
        "x * self.scale + self.table",
        "x += self.table",
        "x @ self.table",
        "self.conv(self.table)",
        "F.conv1d(x, self.table)",
        "x.masked_fill(self.table > 0, 0)",
        "self.table[x.long()]",
        "F.mse_loss(x, self.table)",
        "torch.stack([each * 2 for each in (x, self.table)])",
    ],
)
def test_each_wording_is_understood(blamed_as_marked, use):
    with Simulation("cuda"):
        (finding,) = blamed_as_marked(MODEL.format(use))
    assert finding.message == "`table` is on cpu, but meets tensors on cuda:0"


def test_a_tensor_on_another_gpu(blamed_as_marked):
    source = """
        class Net(nn.Linear):
            def forward(self, x):
                return x + torch.ones(4, device="cuda:0")  # default-device-tensor
        Net(4, 4).to("cuda:1")(torch.ones(4, device="cuda:1"))
    """
    with Simulation("cuda", gpus=2):
        (finding,) = blamed_as_marked(source)
    assert "on cuda:0 while the model runs on cuda:1" in finding.message


@pytest.mark.parametrize("foreach", [False, True])
def test_the_state_of_an_optimizer(error_of, foreach):
    source = f"""
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters(), foreach={foreach})
        for device in ("cpu", "cuda"):
            model.to(device)(torch.ones(4, device=device)).sum().backward()
            optimizer.step()
    """
    with Simulation("cuda"):
        assert [finding.rule for finding in annotate(error_of(source))] == ["stale-optimizer"]
