import pytest


def test_one_run_names_every_stray_and_each_cause_once(as_marked):
    first, second = as_marked("""
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.scale = torch.ones(4)  # error: unregistered-tensor 0.scale
                self.shifts = {k: torch.ones(4) for k in "ab"}  # error: unregistered-tensor 0.shifts['a']
            def forward(self, x):
                return x * self.scale.cos().exp() + self.shifts["a"] + self.shifts["b"]
        nn.Sequential(*(Block() for _ in range(24))).cuda()(ones())
    """)
    assert first.used_at.line == first.line + 3
    assert first.raises.startswith("Expected all tensors to be on the same device")
    assert first.help == "self.scale = nn.Buffer(torch.ones(4), persistent=False)"
    assert "needs no gradient" in first.detail
    assert "BufferDict" in second.help


@pytest.mark.parametrize(
    ("made", "used", "mark"),
    [
        ("torch.ones(4, requires_grad=True)", "self.held", "unregistered-parameter held"),
        ("[nn.Parameter(torch.ones(4))]", "self.held[0]", "unregistered-parameter held[0]"),
        ("nn.Parameter(torch.ones(4)) * 0.1", "self.held", "demoted-parameter held"),
        (
            "[nn.Linear(4, 4), nn.Linear(4, 4)]",
            "self.held[1](self.held[0](x))",
            "unregistered-module held[0]",
        ),
        ("{'a': nn.BatchNorm1d(4)}", "self.held['a'](x)", "unregistered-module held['a']"),
        ("nn.Linear(4, 4).forward", "self.held(x)", "unregistered-module held.__self__"),
        (
            "torch.distributions.Normal(torch.zeros(4), 1)",
            "self.held.sample()",
            "unregistered-distribution held",
        ),
        ("functools.partial(torch.add, torch.ones(4))", "self.held(x)", "unregistered-tensor held.args[0]"),
        ("torch.from_numpy(torch.ones(4).numpy())", "self.held", "unregistered-tensor held"),
        ("torch.FloatTensor([1, 2, 3, 4])", "self.held", "unregistered-tensor held"),
        ("self.weight.exp()", "self.held", "stale-cache held"),
        ("self.weight.view(1, 4)", "self.held", "stale-alias held"),
        ("[self.table]", "self.held[0]", "stale-alias held[0]"),
    ],
)
def test_each_kind_of_stray_gets_its_own_rule(as_marked, made, used, mark):
    as_marked(f"""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.ones(4))
                self.table = nn.Buffer(torch.ones(4))
                self.held = {made}  # error: {mark}
            def forward(self, x):
                return x * {used}
        Model().cuda()(ones())
    """)


def test_a_helper_object_a_class_attribute_and_a_late_attribute(as_marked):
    as_marked("""
        @dataclasses.dataclass
        class Stats:
            mean: torch.Tensor
        class Noise:
            def __init__(self):
                self.sigma = torch.ones(4)  # error: unregistered-tensor noise.sigma
        class Model(nn.Module):
            axes = torch.eye(4)  # error: unregistered-tensor axes
            def __init__(self):
                super().__init__()
                self.noise = Noise()
                self.stats = Stats(torch.zeros(4))  # error: unregistered-tensor stats.mean
            def forward(self, x):
                return (x - self.stats.mean) @ self.axes * self.noise.sigma + self.late
        model = Model()
        model.late = torch.ones(4)  # error: unregistered-tensor late
        model.cuda()(ones())
    """)


def test_a_stray_that_is_read_outside_any_call(as_marked):
    as_marked("""
        class Schedule(nn.Module):
            def __init__(self):
                super().__init__()
                self.betas = torch.ones(4)  # error: unregistered-tensor betas
        def main():
            schedule = Schedule().cuda()
            return ones() * schedule.betas
        main()
    """)


def test_a_cache_filled_before_the_move_is_stale_and_one_filled_after_it_lacks_a_device(as_marked):
    source = """
        class Model(nn.Module):
            mask = None
            def forward(self, x):
                if self.mask is None:
                    self.mask = torch.ones(4)  # error: {} mask
                return x * self.mask
        model = Model()
        {}
        model.cuda()(ones())
    """
    as_marked(source.format("stale-cache", "model(torch.ones(4))"))
    as_marked(source.format("default-device-tensor", ""))


def test_an_override_that_a_parent_never_calls(as_marked):
    as_marked("""
        class Child(nn.Module):
            def __init__(self):
                super().__init__()
                self.grid = torch.ones(4)  # error: bypassed-to 0.grid
            def to(self, device):
                self.grid = self.grid.to(device)
                return super().to(device)
            def forward(self, x):
                return x + self.grid
        nn.Sequential(Child()).to("cuda")(ones())
    """)


def test_an_override_that_skips_super(as_marked):
    as_marked("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
            def to(self, device):  # error: bypassed-to second.weight
                self.first.to(device)
                return self
            def forward(self, x):
                return self.second(self.first(x))
        Model().to("cuda")(ones())
    """)


def test_modules_that_no_move_reached(as_marked):
    never, loss, late = as_marked("""
        class Net(nn.Sequential):
            def __init__(self):
                super().__init__(nn.Linear(4, 4), nn.Linear(4, 4))
        net = Net()  # error: device-mismatch net.0.weight
        criterion = nn.CrossEntropyLoss(torch.ones(4))  # error: device-mismatch criterion.weight
        criterion(net(ones()), ones(2).long())
        tuned = Net().cuda()
        tuned[1] = nn.Linear(4, 2)  # error: device-mismatch 1
        tuned(ones())
    """)
    assert never.help == 'net = Net().to("cuda")'
    assert loss.help == 'criterion = nn.CrossEntropyLoss(torch.ones(4)).to("cuda")'
    assert "after the move at train.py" in late.detail


def test_optimizer_state_from_before_the_move(as_marked):
    as_marked("""
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters())
        train(lambda: model(torch.ones(4)).sum(), optimizer)
        model.cuda()  # error: stale-optimizer
        train(lambda: model(ones()).sum(), optimizer)
    """)


def test_an_ignored_attribute_is_not_reported(as_marked):
    as_marked("""
        import torchstray
        model = nn.Linear(4, 4)
        model.table = torch.ones(4)
        torchstray.ignore(model, "table")
        model.cuda()(ones()) * model.table.exp()
    """)


def test_what_works_on_a_gpu_is_at_most_a_note(run):
    report = run("""
        class Model(nn.Linear):
            def __init__(self):
                super().__init__(4, 4)
                self.scalar, self.order, self.moved = torch.tensor(2.0), torch.randperm(4), torch.ones(4)
            def forward(self, x):
                return (x * self.scalar)[:, self.order] + self.moved.to(x)
        model = Model().cuda()
        model(ones())
    """).report
    assert {(f.severity, f.path) for f in report.findings} == {
        ("note", n) for n in ("scalar", "order", "moved")
    }


def test_after_a_move_to_the_cpu_it_is_what_stays_on_the_device_that_is_blamed(as_marked):
    as_marked("""
        class Masked(nn.Module):
            def __init__(self):
                super().__init__()
                self.mask = ones()  # error: unregistered-tensor 0.mask
            def forward(self, x):
                return x * self.mask
        model = nn.Sequential(Masked(), nn.Linear(4, 4)).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        train(lambda: model(ones()).sum(), optimizer)
        model.cpu()  # error: stale-optimizer
        model(torch.ones(2, 4))
        optimizer.step()
    """)


def test_optimizer_state_that_is_made_on_the_cpu(as_marked):
    as_marked("""
        model = nn.Linear(4, 4, bias=False).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        optimizer.state[model.weight]["momentum_buffer"] = torch.zeros(4, 4)  # error: stale-optimizer
        train(lambda: model(ones()).sum(), optimizer)
    """)


def test_a_model_inside_another_object_is_named_by_the_way_to_it(as_marked):
    (finding,) = as_marked("""
        nets = {"target": nn.Linear(4, 4)}  # error: device-mismatch nets['target'].weight
        nets["target"](ones())
    """)
    assert finding.message.startswith("`nets['target']` (Linear)")


def test_an_override_that_calls_its_base_by_name_is_not_blamed(as_marked):
    as_marked("""
        class Net(nn.Linear):
            def to(self, *args, **kwargs):
                return nn.Module.to(self, *args, **kwargs)
            def cuda(self):
                return self.to("cuda")
        model = Net(4, 4)  # error: device-mismatch model.weight
        model(ones())
    """)


def test_the_ending_names_the_raise_and_not_the_cleanup(run):
    outcome = run("try:\n    raise ValueError\nfinally:\n    x = 1\n")
    assert any("ValueError at train.py:14" in caveat for caveat in outcome.report.caveats)


def test_a_stray_in_a_scripted_child(as_marked):
    as_marked("""
        class Scale(nn.Module):
            def __init__(self):
                super().__init__()
                self.table = torch.ones(4)  # error: unregistered-tensor 1.table
            def forward(self, x):
                return x * self.table
        nn.Sequential(nn.Linear(4, 4), torch.jit.script(Scale())).cuda()(ones())
    """)


@pytest.mark.slow
def test_metrics_of_a_library_in_a_dict_are_blamed_once(as_marked):
    pytest.importorskip("torchmetrics")
    as_marked("""
        from torchmetrics.classification import MulticlassRecall
        class Model(nn.Linear):
            def __init__(self):
                super().__init__(4, 4)
                self.metrics = {"recall": MulticlassRecall(4)}  # error: unregistered-module metrics['recall']
        model = Model().cuda()
        model.metrics["recall"](ones(), torch.arange(2, device="cuda"))
    """)
