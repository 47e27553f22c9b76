import re
import textwrap

import pytest

from tests.short_loops import SHORT_LOOPS, hollow
from torchstray.devices.cards import CARDS
from torchstray.profiling.roofline import LAUNCH_SECONDS, verdict_on
from torchstray.profiling.totals import Totals
from torchstray.report.profile import Verdict

MLP = """
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).cuda()
    x = torch.randn({batch}, 64, device="cuda")
    train(lambda: model(x).sum(), torch.optim.Adam(model.parameters()), steps=2)
"""
RESNET_50 = """
    def convolution(inputs, outputs, size, stride=1):
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(outputs))

    class Bottleneck(nn.Module):
        def __init__(self, inputs, width, stride):
            super().__init__()
            self.body = nn.Sequential(
                convolution(inputs, width, 1), nn.ReLU(True),
                convolution(width, width, 3, stride), nn.ReLU(True),
                convolution(width, 4 * width, 1),
            )
            self.skip = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

        def forward(self, x):
            return F.relu(self.body(x) + self.skip(x), True)

    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1))
            inputs = 4 * width
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000)).cuda()
    assert sum(parameter.numel() for parameter in model.parameters()) == 25_557_032
    images = torch.randn({batch}, 3, {size}, {size}, device="cuda")
    train(lambda: model(images).sum(), torch.optim.SGD(model.parameters()), steps=1)
"""


def test_a_small_mlp_is_launch_bound_until_its_batch_is_the_one_advised(profiled):
    def profile(batch):
        return profiled(MLP.format(batch=batch), gpu_model="T4").profile

    small = profile(8)
    assert small.verdict is Verdict.LAUNCH
    assert len(small.changes) == 3
    advised = int(
        re.search(r"batch size from 8: roughly ([\d,]+)", small.changes[0].advice)[1].replace(",", "")
    )
    assert profile(advised // 4).verdict is Verdict.LAUNCH
    assert profile(advised).verdict is Verdict.MEMORY


def test_resnet_50_at_a_large_batch_keeps_the_device_busy(profiled):
    # Small images and the slowest card keep this quick.
    profile = profiled(RESNET_50.format(batch=64, size=32), gpu_model="K80").profile
    assert profile.verdict is Verdict.COMPUTE
    assert not any("batch" in change.advice or "16 bits" in change.advice for change in profile.changes)


def test_uploading_a_large_constant_is_transfer_bound_and_names_it(profiled):
    report = profiled("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.head, self.table = nn.Linear(4, 1024), torch.randn(1024, 1024)
            def forward(self, x):
                return self.head(x) @ self.table.to(x.device)
        model = Net().cuda()
        train(lambda: model(ones()).sum(), torch.optim.Adam(model.parameters()))
    """)
    assert report.profile.verdict is Verdict.TRANSFER
    assert [(finding.rule, finding.path) for finding in report.findings] == [("repeated-transfer", "table")]
    assert report.profile.changes[0].advice.startswith("Keep `table` on the device")


def test_reading_each_element_is_sync_bound(profiled):
    profile = profiled("""
        model = nn.Linear(4, 1).cuda()
        for _ in range(3):
            scores = [score.item() for score in model(ones(50, 4))]
    """).profile
    assert profile.verdict is Verdict.SYNC
    assert profile.changes[0].advice.startswith("Avoid the 50 waits")
    assert profile.changes[0].location == profile.lines[-1].location


def test_times_follow_from_the_cards_figures(profiled):
    source = 'x = torch.empty(1024, 1024, device="cuda").zero_(); x @ x'
    profile = profiled(source, gpu_model="T4").profile
    assert (profile.verdict, profile.steps) == (Verdict.COMPUTE, 0)
    assert profile.step.seconds[Verdict.COMPUTE] == pytest.approx(2 * 1024**3 / (0.9 * 8.1e12))
    assert profile.step.seconds[Verdict.MEMORY] == pytest.approx(4 * 1024**2 / (0.65 * 320e9))
    assert "torch.float16" in profile.changes[0].advice


@pytest.mark.parametrize(
    ("microseconds", "verdict"),
    [
        ((80, 0, 30, 40), Verdict.LAUNCH),
        ((80, 70, 60, 50), Verdict.MEMORY),
        ((8, 70, 50, 60), Verdict.TRANSFER),
    ],
)
def test_launches_limit_a_step_only_if_they_outlast_all_of_its_kernels(microseconds, verdict):
    launches, copies, memory, compute = (value * 1e-6 for value in microseconds)
    step = Totals(
        ops=launches / LAUNCH_SECONDS, copy_seconds=copies, memory_seconds=memory, compute_seconds=compute
    )
    assert verdict_on(step) is verdict


def test_pinned_memory_is_advised_only_if_it_is_not_used(profiled):
    def advice(pin):
        source = f"for _ in range(3): torch.randn(10**6, pin_memory={pin}).cuda().sum()"
        return profiled(source).profile.changes[0].advice

    assert "pinned" in advice(False)
    assert "pinned" not in advice(True)


def test_a_program_that_stays_on_the_cpu_has_no_verdict(profiled):
    report = profiled(
        "net = nn.Linear(4, 4); train(lambda: net(torch.ones(4)).sum(), torch.optim.Adam(net.parameters()))"
    )
    assert (report.profile.verdict, report.profile.lines, report.profile.changes) == (None, (), ())
    assert "no verdict" in str(report)


@pytest.mark.parametrize(("model", "capability"), [("K80", 3), ("T4", 7), ("A100", 8), ("H100", 9)])
def test_the_program_sees_the_chosen_card(run, capsys, model, capability):
    run(
        "print(torch.cuda.get_device_name(), torch.cuda.get_device_capability()[0], ones().sum())",
        gpu_model=model,
    )
    assert capsys.readouterr().out.startswith(f"{CARDS[model].name} {capability}")
    assert model in CARDS[model].name


def test_the_peak_includes_what_only_backward_holds(profiled):
    (memory,) = profiled("""
        weight = ones(1024).requires_grad_()
        weight.sin().sum().backward()
        torch.cuda.reset_peak_memory_stats()
    """).memory
    # The weight, the cosine and the gradient, and the loss and its seed at 512 bytes each.
    assert memory.peak_allocated == 3 * 4096 + 1024


@pytest.mark.parametrize("is_half", [False, True])
def test_16_bits_are_not_advised_to_a_job_that_has_them(profiled, is_half):
    source = f"""
        weight = torch.empty(4096, 4096, device="cuda")
        with torch.autocast("cuda", enabled={is_half}):
            for _ in range(3): (weight @ weight).softmax(0).softmax(0).softmax(0)
    """
    changes = profiled(source, extras=(hollow,)).profile.changes
    assert any("16 bits" in change.advice for change in changes) != is_half


def test_the_whole_job_is_estimated_from_the_usual_iterations(profiled):
    profile = profiled(
        SHORT_LOOPS
        + textwrap.dedent("""
        for epoch in cut(10, after=2):
            for step in cut(1000):
                train(lambda: model(x).sum(), optimizer, steps=1)
    """)
    ).profile
    assert profile.job_seconds == pytest.approx(10_000 * profile.seconds, rel=0.01)
