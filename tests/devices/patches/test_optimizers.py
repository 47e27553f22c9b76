import copy

import pytest
import torch
from torch import nn, optim

from torchstray.devices.simulation import Simulation

OPTIMIZERS = [
    *((kind, {}) for kind in (optim.Adadelta, optim.Adafactor, optim.Adam, optim.Adamax, optim.ASGD)),
    *((kind, {}) for kind in (optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.Adagrad)),
    (optim.SGD, {"momentum": 0.9}),
    (optim.SGD, {"momentum": 0.9, "fused": True}),
    (optim.AdamW, {"amsgrad": True}),
    (optim.AdamW, {"foreach": True}),
    (optim.AdamW, {"fused": True}),
    (optim.LBFGS, {"max_iter": 2}),
]


def step(model, optimizer, device):
    def closure():
        optimizer.zero_grad()
        loss = model(torch.randn(4, 3, device=device)).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        return loss

    optimizer.step(closure)


def train(kind, options, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.1), nn.Linear(4, 1)).to(device)
    optimizer = kind(model.parameters(), lr=0.1, **options)
    for _ in range(3):
        step(model, optimizer, device)
    return [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_training_gives_the_weights_of_a_cpu_run(kind, options):
    expected = train(kind, options, "cpu")
    with Simulation():
        assert train(kind, options, "cuda") == expected


@pytest.mark.parametrize(
    ("kind", "options"), [(optim.Adam, {}), (optim.SGD, {"momentum": 0.9}), (optim.Adam, {"foreach": True})]
)
def test_state_that_stayed_behind_is_refused(gpu, kind, options):
    model = nn.Linear(3, 2)
    optimizer = kind(model.parameters(), **options)
    step(model, optimizer, "cpu")
    with pytest.raises(RuntimeError, match="same device"):
        step(model.cuda(), optimizer, "cuda")
    optimizer.load_state_dict(optimizer.state_dict())
    step(model, optimizer, "cuda")


def test_state_that_is_moved_between_steps_is_noticed(gpu):
    model = nn.Linear(3, 2).cuda()
    optimizer = optim.Adam(model.parameters())
    for _ in range(3):
        step(model, optimizer, "cuda")
    average = optimizer.state[model.bias]["exp_avg"]
    average.data = average.cpu()
    with pytest.raises(RuntimeError, match="same device"):
        step(model, optimizer, "cuda")


def test_hooks_run_inside_the_simulation(gpu):
    model, seen = nn.Linear(3, 2).cuda(), []
    optimizer = optim.Adam(model.parameters())
    optimizer.register_step_post_hook(lambda *_: seen.append(model.weight.is_cuda))
    for _ in range(2):
        step(model, optimizer, "cuda")
    assert seen == [True, True]


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_parameters_on_several_devices(two_gpus, options):
    parameters = [nn.Parameter(torch.ones(2, device=device)) for device in ("cuda:0", "cuda:1", "cpu")]
    optimizer = optim.Adam(parameters, **options)
    for _ in range(2):
        sum(parameter.sum().to(0) for parameter in parameters).backward()
        nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
    assert [optimizer.state[p]["exp_avg"].device for p in parameters] == [p.device for p in parameters]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch asks for no stream in a step")
def test_a_step_on_the_cpu_initialises_cuda_as_the_real_one_does(gpu):
    model = nn.Linear(3, 2)
    optimizer = optim.Adam(model.parameters())
    assert not torch.cuda.is_initialized()
    step(model, optimizer, "cpu")
    assert torch.cuda.is_initialized()


def test_a_capturable_optimizer_still_warns_that_nothing_is_captured(gpu):
    optimizer = copy.deepcopy(optim.Adam(nn.Linear(3, 2).cuda().parameters(), capturable=True))
    with pytest.warns(UserWarning, match="running without CUDA graph capture"):
        optimizer.step()
