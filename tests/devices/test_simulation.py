import gc
import subprocess
import sys
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn

import torchstray
from torchstray.compat.internals import UnsupportedTorchError
from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.simulation import Simulation, active
from torchstray.state.tags import device_of, site_of

MIXED = "Expected all tensors to be on the same device"


def snapshot():
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"]
    classes = [
        torch.Tensor,
        torch.UntypedStorage,
        torch.autograd.Function,
        threading.Thread,
        torch.optim.Adam,
    ]
    return {id(owner): dict(vars(owner)) for owner in (*modules, *classes, warnings)}, list(sys.meta_path)


def test_leaving_restores_torch_even_after_an_exception():
    with Simulation():
        pass
    before, finders = snapshot()
    with pytest.raises(KeyError), Simulation():  # noqa: PT012
        torch.set_default_device("cuda")
        raise KeyError
    after, finders_after = snapshot()
    changed = [
        name
        for owner, members in before.items()
        for name in members.keys() | after[owner].keys()
        if members.get(name) is not after[owner].get(name)
    ]
    assert changed == []
    assert finders_after == finders
    assert torch.ones(1).device.type == "cpu"
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert active() is None


def test_tensors_are_plain_afterwards_and_come_back_on_the_same_machine():
    simulation = Simulation()
    with simulation:
        tensor = torch.ones(2, device="cuda")
    assert (tensor.device.type, device_of(tensor).type) == ("cpu", "cpu")
    assert (tensor + torch.ones(2)).numpy().tolist() == [2, 2]
    with simulation:
        assert tensor.is_cuda
    assert simulation.operations == 1


def test_tags_of_another_machine_count_as_cpu():
    with Simulation(gpus=2):
        tensor = torch.ones(2, device="cuda:1")
    with Simulation():
        assert (tensor + torch.ones(2)).device.type == "cpu"


def test_what_was_made_before_is_on_the_cpu():
    model, old = nn.Linear(2, 2), torch.ones(2)
    with Simulation():
        model.cuda()
        with pytest.raises(RuntimeError, match=MIXED):
            model(old.expand(3, 2))
        assert not old.is_cuda


def test_only_the_inner_simulation_is_in_force(gpu, recorder):
    on_gpu = torch.ones(2, device="cuda")
    with Simulation(continue_on_mismatch=True) as inner:
        assert active() is inner
        assert (on_gpu + torch.ones(2)).is_cuda
    assert (recorder.mismatches, inner.operations, active()) == ([], 1, gpu)
    with pytest.raises(RuntimeError, match=MIXED):
        on_gpu + torch.ones(2)


def test_another_machine_cannot_nest(gpu):
    with (
        pytest.raises(RuntimeError, match="gpus=2 inside a simulation of cuda with gpus=1"),
        Simulation(gpus=2),
    ):
        pass
    assert torch.cuda.device_count() == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"device": "tpu"}, "Choose from: cuda"), ({"gpus": 0}, "not 0"), ({"gpus": "2"}, "'2'")],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        Simulation(**arguments)


def test_a_missing_private_api_names_the_version(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_engine_run_backward")
    with pytest.raises(UnsupportedTorchError, match="_engine_run_backward") as caught, Simulation():
        pass
    assert torch.__version__ in str(caught.value)
    assert active() is None


def test_other_accelerators_are_absent(gpu):
    assert not torch.backends.mps.is_available()
    assert not torch.xpu.is_available()
    with pytest.raises(NotSimulatedError, match="no mps device"):
        torch.ones(1).to("mps")


def test_an_imported_stand_in_is_the_original_afterwards():
    with Simulation():
        is_available, float_tensor, generator = torch.cuda.is_available, torch.FloatTensor, torch.Generator
    assert is_available() == torch.cuda.is_available()
    assert isinstance(torch.ones(1).double().type(float_tensor), float_tensor)
    assert isinstance(generator(), torch.Generator)


def test_no_tensor_is_kept_alive(lenient):
    gc.disable()
    try:
        stray = torch.ones(2, requires_grad=True)
        result = torch.ones(2, device="cuda") * stray
        result.register_hook(lambda grad: None)
        result.sum().backward()
        references = weakref.ref(stray), weakref.ref(result)
        del stray, result
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_tag_outlasts_a_garbage_cycle_that_held_its_storage(gpu):
    tensor = torch.ones(2, device="cuda")
    cycle = [tensor.untyped_storage()]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert tensor.is_cuda


def test_a_site_is_the_line_that_made_the_storage(gpu):
    line = sys._getframe().f_lineno
    layer = nn.Linear(2, 2)
    result = layer.cuda()(torch.ones(1, 2).cuda())
    made = nn.Linear(2, 2)
    assert (site_of(made.weight).file, site_of(made.weight).line) == (__file__, line + 3)
    assert site_of(result.view(2)).line == site_of(layer.weight).line == line + 2


def test_dynamo_can_be_imported_inside_and_used_afterwards():
    program = """
import torch
from torchstray.devices.simulation import Simulation
with Simulation():
    model = torch.nn.TransformerEncoderLayer(4, 2, 4).cuda()
    torch.optim.SGD(model.parameters(), lr=1)
    assert torch.compile(model)(torch.ones(2, 1, 4, device="cuda")).is_cuda
graphs = []
compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
compiled(torch.ones(2, 1, 4))
assert len(graphs) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_threads_may_leave_in_the_order_in_which_they_entered():
    originals = nn.Module.__init__, nn.Module._apply
    first_in, second_in, first_out = (threading.Event() for _ in range(3))
    seen = []

    def first():
        with torchstray.simulate():
            first_in.set()
            second_in.wait(20)
        first_out.set()

    def second():
        first_in.wait(20)
        with torchstray.simulate():
            second_in.set()
            first_out.wait(20)
            seen.append(nn.Linear(1, 1).cuda().weight.is_cuda)

    threads = [threading.Thread(target=work) for work in (first, second)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [True]
    assert (nn.Module.__init__, nn.Module._apply) == originals
    assert active() is None
