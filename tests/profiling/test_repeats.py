import pytest

from tests.short_loops import hollow
from torchstray.rules import Rule
from torchstray.rules.catalogue import page


def test_the_catalogues_examples(profiled):
    example = page(Rule.REPEATED_TRANSFER)
    (finding,) = profiled(example.wrong).findings
    assert (finding.rule, finding.severity, finding.path) == (Rule.REPEATED_TRANSFER, "warning", "basis")
    assert "20 times, unchanged (5 MiB in all)" in finding.message
    assert finding.help in example.right
    assert not profiled(example.right).findings


def test_constants_that_models_hold(as_marked):
    findings = as_marked(
        """
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.filters = [torch.randn(4), torch.randn(4)]  # warning: repeated-transfer 0.filters[0]
                self.positions = torch.randn(9, 4)  # warning: repeated-transfer 0.positions
                self.mask = torch.rand(4) > 0.5  # warning: repeated-transfer 0.mask
            def forward(self, x):
                for kernel in self.filters:
                    x = x * kernel.cuda()
                x = x + self.positions[: len(x)].type_as(x)
                return x * self.mask.float().to(x.device)
        model = nn.Sequential(Block(), Block())
        for step in range(8):
            model(ones(1 + step % 2, 4))
        """,
        profile=True,
    )
    assert [finding.message.split()[6] for finding in findings] == ["32", "16", "16"]


def test_constants_in_variables_and_those_made_anew(as_marked):
    as_marked(
        """
        data = {"x": torch.randn(2048, 4)}  # warning: repeated-transfer data['x']
        class Net(nn.Linear):
            def forward(self, x):
                ramp = torch.arange(2048.0)  # warning: repeated-transfer ramp
                return super().forward(x).T * ramp.to(x.device)
        model = Net(4, 4).cuda()
        train(lambda: model(data["x"].cuda()).sum(), torch.optim.SGD(model.parameters()))
        """,
        profile=True,
    )


def test_a_tiny_constant_outside_a_model_is_a_note(profiled):
    report = profiled("""
        model = nn.Linear(4, 4).cuda()
        for _ in range(5):
            model(ones()) - torch.tensor([0.5] * 4, device="cuda")
    """)
    assert [(finding.rule, finding.severity) for finding in report.findings] == [
        ("repeated-transfer", "note")
    ]


@pytest.mark.parametrize(
    "loop",
    [
        "for batch in torch.randn(4, 2, 4).unbind() * 5: model(batch.cuda())",
        "for batch in [torch.randn(2, 4) for _ in range(2)] * 5: model(batch.cuda())",
        "for mask in torch.utils.data.DataLoader(torch.ones(20, 4), 2):\n    model(mask.cuda())",
        "for _ in range(5): model(torch.randn(2, 4).cuda())",
        "for _ in range(5): model(staging.normal_().cuda())",
        "for _ in range(5): staging.data.add_(1); model(staging.cuda())",
        "copies = [staging.cuda() for _ in range(5)]; model(ones())",
        "layers = nn.Sequential(*(nn.LayerNorm(4, bias=False) for _ in range(5))).cuda()",
        "for _ in range(5): model.cpu().cuda()(ones())",
        "for _ in range(5): model(ones()); model.load_state_dict(nn.Linear(4, 4).state_dict())",
    ],
)
def test_what_is_no_repeat(profiled, loop):
    assert not profiled(f"model, staging = nn.Linear(4, 4).cuda(), torch.zeros(2, 4)\n{loop}").findings


def test_an_ignored_tensor_is_on_the_cpu_on_purpose(profiled):
    report = profiled("""
        import torchstray
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.table = torch.randn(4, 4)
                torchstray.ignore(self, "table")
            def forward(self, x):
                return x @ self.table.to(x.device)
        model = Net()
        for _ in range(5):
            model(ones())
    """)
    assert not report.findings


def test_uploads_of_hollow_tensors_are_not_taken_for_repeats(profiled):
    source = """
        model = nn.Linear(256, 1).cuda()
        train(lambda: model(torch.randn(8, 64, 256).cuda()).sum(), torch.optim.SGD(model.parameters()), 5)
    """
    assert profiled(source, extras=(hollow,)).findings == ()
