import pytest

NET = """
        def net():
            return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
        def sgd(*modules):
            return torch.optim.SGD([p for module in modules for p in module.parameters()], lr=0.1)
"""

NORMAL = {
    "frozen layer": """
        model = net()
        model[0].requires_grad_(False)
        train(lambda: model(ones()).sum(), sgd(model[1]))""",
    "ema copy": """
        model = net()
        ema = copy.deepcopy(model)
        train(lambda: (model(ones()) - ema(ones() * 2)).square().sum(), sgd(model))""",
    "ema copy made before the move, inside the model": """
        online = nn.Linear(4, 4)
        model = nn.ModuleDict({"online": online, "target": copy.deepcopy(online)}).cuda()
        train(lambda: (online(ones()) - model.target(ones() * 2)).square().sum(), sgd(online))""",
    "gan": """
        g, d = net(), net()
        for_g, for_d = sgd(g), sgd(d)
        for _ in range(3):
            train(lambda: d(g(ones()).detach()).sum(), for_d, 1)
            train(lambda: -d(g(ones())).sum(), for_g, 1)""",
    "second optimizer built later": """
        g, d = net(), net()
        train(lambda: d(g(ones())).sum(), sgd(g))
        train(lambda: d(g(ones())).sum(), sgd(d))""",
    "a first step without gradients, beside a teacher that has some": """
        model, teacher = net(), net()
        optimizer = sgd(model)
        teacher(ones()).sum().backward()
        optimizer.step()
        train(lambda: model(ones()).sum(), optimizer)""",
    "accumulation and an idle branch": """
        model = net()
        optimizer = sgd(model)
        for step in range(40):
            model[step % 7 == 0](ones()).sum().backward()
            if step % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()""",
    "gradients of inputs": """
        model = net()
        train(lambda: model(ones().requires_grad_()).sum(), sgd(model))
        net()(ones().requires_grad_()).sum().backward()
        train(lambda: model(ones()).sum(), sgd(model))""",
    "optimised input": """
        model, image = net(), ones().requires_grad_()
        train(lambda: model(image).sum(), torch.optim.Adam([image]))""",
    "pretrained loss network": """
        model, critic = net(), net()
        critic.load_state_dict(net().state_dict())
        train(lambda: critic(model(ones())).sum(), sgd(model))""",
    "fine-tuned head": """
        model = net()
        model.load_state_dict(net().state_dict())
        model[1] = nn.Linear(4, 2).cuda()
        train(lambda: model(ones()).sum(), sgd(model[1]))""",
    "updated by hand": """
        def main():
            model = net()
            optimizer = sgd(model[1])
            for _ in range(3):
                train(lambda: model(ones()).sum(), optimizer, 1)
                for p in model[0].parameters():
                    p.data -= 0.1 * p.grad
        main()""",
    "stored activations and inputs": """
        class Model(nn.Linear):
            def forward(self, x):
                self.input = x
                self.output = super().forward(x)
                return self.output
        model = Model(4, 4)
        model(torch.ones(4, requires_grad=True))
        model.cuda()
        train(lambda: model(ones().requires_grad_()).sum(), sgd(model))""",
    "optimizer built before a move to cuda": """
        model = nn.LSTM(4, 4)
        optimizer = sgd(model)
        model.cuda()
        train(lambda: model(ones())[0].sum(), optimizer)""",
    "weight norm and pruning": """
        from torch.nn.utils import prune
        pruned = prune.identity(nn.Linear(4, 4), "weight")
        model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), pruned)
        model.cuda()
        train(lambda: model(ones()).sum(), sgd(model))""",
    "lazy layer and checkpointing": """
        from torch.utils.checkpoint import checkpoint
        model = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 4)).cuda()
        train(lambda: checkpoint(model, ones().requires_grad_(), use_reentrant=True).sum(), sgd(model))""",
    "hidden layer given to the optimizer by hand": """
        model = net()
        model.extra = [net()]
        train(lambda: model.extra[0](model(ones())).sum(), sgd(model, model.extra[0]))""",
}


@pytest.mark.parametrize("name", NORMAL)
def test_normal_training_raises_no_alarm(as_marked, name):
    as_marked(NET + NORMAL[name])


def test_a_layer_that_no_optimizer_holds(as_marked):
    (finding,) = as_marked(f"""{NET}
        model = net()
        optimizer = torch.optim.SGD(model[0].parameters())  # error: untrained-parameter 1
        train(lambda: model(ones()).sum(), optimizer)
    """)
    assert finding.message == "`1` gets gradients, but no optimizer holds it"


def test_a_second_network_and_a_free_parameter_that_no_optimizer_holds(as_marked):
    as_marked(f"""{NET}
        encoder, decoder = net(), nn.Linear(4, 4, device="cuda")
        nn.init.orthogonal_(decoder.weight)
        temperature = nn.Parameter(torch.ones(1).cuda())  # error: untrained-parameter
        optimizer = torch.optim.SGD(encoder.parameters())  # error: untrained-parameter
        train(lambda: decoder(encoder(ones())).sum() * temperature, optimizer)
    """)


@pytest.mark.parametrize(
    ("made", "used", "mark"),
    [
        ("nn.Parameter(torch.ones(4)).cuda()", "self.held", "demoted-parameter held"),
        ("torch.ones(4, requires_grad=True).to('cuda')", "self.held", "demoted-parameter held"),
        ("torch.ones(4, device='cuda', requires_grad=True)", "self.held", "unregistered-parameter held"),
        ("torch.tensor(1.0, requires_grad=True)", "self.held", "unregistered-parameter held"),
        ("[nn.Linear(4, 4).cuda()]", "self.held[0](x)", "unregistered-module held[0]"),
        ("[copy.deepcopy(nn.Linear(4, 4)).cuda()]", "self.held[0](x)", "unregistered-module held[0]"),
        ("self.bias.sum()", "self.held", "stale-cache held"),
    ],
)
def test_strays_that_raise_nothing(as_marked, made, used, mark):
    as_marked(f"""
        class Model(nn.Linear):
            def __init__(self):
                super().__init__(4, 4)
                self.held = {made}  # error: {mark}
            def forward(self, x):
                return super().forward(x) * {used}
        model = Model().cuda()
        train(lambda: model(ones()).sum(), torch.optim.SGD(model.parameters()))
    """)


@pytest.mark.parametrize("layer", ["nn.Linear(4, 4).to(x.device)", "nn.Linear(4, 4, device=x.device)"])
def test_a_layer_built_in_forward_on_the_right_device(as_marked, layer):
    as_marked(f"""
        class Model(nn.Linear):
            def forward(self, x):
                return {layer}(super().forward(x))  # error: module-in-forward
        model = Model(4, 4).cuda()
        train(lambda: model(ones()).sum(), torch.optim.SGD(model.parameters()))
    """)


@pytest.mark.parametrize(
    "change",
    [
        "model[1] = nn.Linear(4, 4).cuda()  # error: stale-optimizer 1.weight",
        "model[1].weight = nn.Parameter(model[1].weight.detach() / 2)  # error: stale-optimizer 1.weight",
        "model.load_state_dict(net().state_dict(), assign=True)  # error: stale-optimizer 0.weight",
    ],
)
def test_parameters_replaced_late_in_training(as_marked, change):
    (finding,) = as_marked(f"""{NET}
        model = net()
        optimizer = sgd(model)
        train(lambda: model(ones()).sum(), optimizer, 18)
        {change}
        train(lambda: model(ones()).sum(), optimizer, 1)
    """)
    assert f"the assignment at train.py:{finding.line} replaced" in finding.message


def test_an_optimizer_for_another_copy(as_marked):
    as_marked(f"""{NET}
        model = net()
        optimizer = torch.optim.SGD(model.parameters())  # error: stale-optimizer 0.weight
        model = copy.deepcopy(model)
        train(lambda: model(ones()).sum(), optimizer)
    """)


def test_an_optimizer_at_the_address_of_a_freed_one_does_not_clear_its_finding(as_marked):
    as_marked(f"""{NET}
        import gc
        old, model, other = net(), net(), net()
        train(lambda: other(ones()).sum(), sgd(other), 1)
        optimizer = torch.optim.SGD(old.parameters())  # error: stale-optimizer 0.weight
        model(ones()).sum().backward()
        optimizer.step()
        address = id(optimizer)
        del optimizer
        gc.collect()
        blanks = [object.__new__(torch.optim.SGD) for _ in range(20_000)]
        successor = next((each for each in blanks if id(each) == address), blanks[0])
        successor.__init__(other.parameters())
        train(lambda: other(ones()).sum(), successor, 1)
    """)


def test_an_optimizer_built_before_a_move_to_xla(as_marked):
    (finding,) = as_marked(
        """
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters())  # error: stale-optimizer weight
        model.to("xla")
        train(lambda: model(torch.ones(4).to("xla")).sum(), optimizer)
        """,
        device="xla",
    )
    move = finding.line + 1
    assert (
        finding.message == f"the move at train.py:{move} replaced `weight`; the optimizer holds the old one"
    )


def test_a_tensor_that_is_no_leaf_once_it_is_moved(as_marked):
    as_marked(
        """
        weight = torch.ones(4, requires_grad=True).to("cuda")  # error: demoted-parameter
        torch.optim.SGD([weight])
        """,
        status=1,
    )


def test_a_memoised_result_that_outlives_a_step(as_marked):
    as_marked("""
        class Model(nn.Linear):
            @functools.cache
            def stacked(self):  # error: stale-cache stacked(...)
                return torch.stack([self.weight, self.weight])
            def forward(self, x):
                return x @ self.stacked()
        model = Model(4, 4).cuda()
        train(lambda: model(ones()).sum(), torch.optim.SGD(model.parameters()))
    """)


def test_an_output_that_is_kept_for_the_other_optimizers_step(as_marked):
    as_marked("""
        class Pair(nn.Module):
            def __init__(self):
                super().__init__()
                self.g, self.d = nn.Linear(4, 4), nn.Linear(4, 4)
            def forward(self):
                self.fake = self.g(ones())
        pair = Pair().cuda()
        for_g, for_d = torch.optim.SGD(pair.g.parameters()), torch.optim.SGD(pair.d.parameters())
        for _ in range(3):
            pair()
            for optimizer in (for_d, for_g):
                pair.d(pair.fake).sum().backward(retain_graph=True)
                optimizer.step()
    """)


def test_an_optimizer_that_is_given_nothing(as_marked):
    source = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = [nn.Linear(4, 4)]  # error: unregistered-module layers[0]
        model = Model().cuda()
        torch.optim.SGD(model.parameters(), 0.1)
    """
    as_marked(source, status=1)


@pytest.mark.parametrize("copy", ["weight.cuda()", "weight.detach().cuda().requires_grad_()"])
def test_a_tensor_that_is_moved_after_its_optimizer_was_built(as_marked, copy):
    as_marked(f"""
        weight = torch.ones(4, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        weight = {copy}  # error: stale-optimizer
        train(lambda: weight.sum(), optimizer)
    """)


def test_a_weight_that_is_copied_in_each_step_is_current(as_marked):
    as_marked("""
        weight = torch.ones(4, requires_grad=True)
        train(lambda: weight.cuda().sum(), torch.optim.SGD([weight], 0.1))
    """)


def test_results_that_a_method_or_the_loop_keeps_for_one_step_are_current(as_marked):
    as_marked("""
        class Model(nn.Linear):
            def loss(self):
                self.output = self(ones())
                self.saved = [self.output.sum()]
                return self.saved[0]
        model = Model(4, 4).cuda()
        train(model.loss, torch.optim.SGD(model.parameters(), 0.1))
    """)


def test_buffers_that_need_gradients_and_dropout_that_eval_misses(as_marked):
    as_marked("""
        class Model(nn.Linear):
            def __init__(self):
                super().__init__(4, 4)
                self.gain = nn.Buffer(torch.ones(4, requires_grad=True))  # error: unregistered-parameter gain
                self.drops = [nn.Dropout()]  # warning: unregistered-module drops[0]
        model = Model().cuda()
        train(lambda: (model(ones()) * model.gain).sum(), torch.optim.SGD(model.parameters(), 0.1))
        model.eval()
    """)


def test_stored_points_that_the_loss_differentiates_by_are_inputs(as_marked):
    as_marked("""
        class Model(nn.Linear):
            def __init__(self):
                super().__init__(4, 1)
                self.points = torch.rand(2, 4, requires_grad=True).cuda()
            def loss(self):
                value = self(self.points).tanh().sum()
                return torch.autograd.grad(value, self.points, create_graph=True)[0].sum()
        model = Model().cuda()
        train(model.loss, torch.optim.SGD(model.parameters(), 0.1))
    """)
