"""No test has an Apple GPU, so this at least shows that its probes ask what they mean to."""

from torchstray.selfcheck.accelerator import Accelerator
from torchstray.selfcheck.outcomes import Suite
from torchstray.selfcheck.probes import probes_for


def test_the_probes_of_an_apple_gpu_run_on_the_simulated_one():
    apple = Accelerator("mps", "Apple GPU")
    probes = probes_for(apple, Suite.MOVES) | probes_for(apple, Suite.REFUSALS)
    with apple.simulation():
        outcomes = {name: probe() for name, probe in probes.items()}
    assert outcomes["deep_copy"] == 'ok "mps:0"'
    assert outcomes["float64 moved"].startswith("TypeError: Cannot convert a MPS Tensor to float64")
    assert outcomes["float64 moved as float32"] == "ok torch.float32"
    assert not [each for each in outcomes.values() if each.startswith(("NameError", "AttributeError"))]
    assert not probes_for(apple, Suite.MEMORY)
