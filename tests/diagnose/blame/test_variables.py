def test_inputs_that_were_never_moved(as_marked):
    batch, target = as_marked("""
        model = nn.Linear(4, 4).cuda()
        data = [{"x": torch.ones(4)}] * 4
        for batch in torch.utils.data.DataLoader(data, batch_size=2):  # error: device-mismatch batch['x']
            target = torch.zeros(2, 4)  # error: device-mismatch target
            F.mse_loss(model(batch["x"] / 2), target)
    """)
    assert batch.help == """batch['x'] = batch['x'].to("cuda")  # first in the loop"""
    assert target.used_at.line == target.line + 1


def test_a_dropped_move(as_marked):
    (finding,) = as_marked("""
        model = nn.Linear(4, 4)
        model.to("cuda")
        for _ in range(40):
            x = torch.ones(2, 4)
            x.to("cuda")  # error: discarded-move x
            model(x)
    """)
    assert finding.help == "x = x.to('cuda')"


def test_globals_closures_and_defaults(as_marked):
    as_marked("""
        AXES = torch.eye(4)  # error: unregistered-tensor AXES
        def make():
            bias = torch.ones(4)  # error: unregistered-tensor bias
            class Model(nn.Module):
                def forward(self, x, gain=torch.ones(4)):  # error: unregistered-tensor gain
                    turned = AXES.T * 2
                    return (x @ turned + bias) * gain
            return Model()
        make().cuda()(ones())
    """)


def test_an_attribute_of_an_object_that_is_no_module(as_marked):
    as_marked("""
        class Agent:
            def __init__(self):
                self.net = nn.Linear(4, 4).cuda()
                self.noise = torch.ones(4)  # error: device-mismatch self.noise
            def act(self):
                return self.net(ones()) + self.noise
        def main():
            Agent().act()
        main()
    """)


def test_a_tensor_that_is_needed_on_the_cpu(as_marked):
    (finding,) = as_marked("ones().numpy()  # error: device-mismatch")
    assert ".cpu()" in finding.help


def test_a_probe_gets_its_error_and_no_finding(as_marked, capsys):
    as_marked("""
        try:
            ones().numpy()
        except TypeError:
            print("fell back")
    """)
    assert capsys.readouterr().out == "fell back\n"


def test_a_handler_around_a_whole_step_hides_nothing(as_marked):
    as_marked("""
        model = nn.Linear(4, 4).cuda()
        x = torch.ones(4)  # error: device-mismatch x
        try:
            model(x)
        except RuntimeError:
            pass
    """)


def test_the_wrong_gpu(as_marked):
    (finding,) = as_marked(
        """
        first, second = nn.Linear(4, 4).to("cuda:0"), nn.Linear(4, 4).to("cuda:1")
        hidden = first(ones())  # error: device-mismatch hidden
        second(hidden)
        """,
        gpus=2,
    )
    assert finding.message == "`hidden` is on cuda:0, but meets tensors on cuda:1"
