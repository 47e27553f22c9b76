import copy
import io
import pickle

import pytest
import torch
from torch import nn

from torchstray.devices.simulation import Simulation
from torchstray.state.tags import site_of


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return io.BytesIO(file.getvalue())


def devices(state):
    return {name: str(tensor.device) for name, tensor in state.items()}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("map_location", "expected"),
    [
        (None, ("cpu", "cuda:1")),
        ("cpu", ("cpu", "cpu")),
        ("cuda", ("cuda:0", "cuda:0")),
        (torch.device("cuda:1"), ("cuda:1", "cuda:1")),
        ({"cuda:1": "cuda:0"}, ("cpu", "cuda:0")),
        (lambda storage, location: storage, ("cpu", "cpu")),
        (lambda storage, location: storage.cuda(1), ("cuda:1", "cuda:1")),
    ],
)
def test_loading(two_gpus, map_location, expected, zipped):
    state = {"host": torch.ones(2), "gpu": torch.arange(2.0, device="cuda:1")}
    loaded = torch.load(saved(state, _use_new_zipfile_serialization=zipped), map_location=map_location)
    assert tuple(devices(loaded).values()) == expected
    assert loaded["gpu"].tolist() == [0, 1]


def test_a_checkpoint_is_an_ordinary_file_that_says_cuda():
    with Simulation():
        file = saved(nn.Linear(2, 2).cuda().state_dict())
    assert b"torchstray" not in file.getvalue()
    locations = set()
    torch.load(file, map_location=lambda storage, location: locations.add(location) or storage)
    assert locations == {"cuda:0"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_stay_on_their_device(gpu, duplicate):
    state = {
        "host": torch.ones(2),
        "gpu": torch.ones(2).cuda(),
        "parameter": nn.Parameter(torch.ones(2).cuda()),
        "sparse": torch.eye(2).cuda().to_sparse(),
    }
    assert devices(duplicate(state)) == devices(state)


def test_a_deep_copy_keeps_the_site_of_the_original(gpu):
    original = torch.ones(2)
    assert site_of(copy.deepcopy(original)) == site_of(original)


def test_storages(gpu, recorder):
    storage = torch.ones(2).untyped_storage().cuda()
    assert (str(storage.device), storage.is_cuda, storage.cpu().is_cuda) == ("cuda:0", True, False)
    assert recorder.transfers == [("cpu", "cuda:0"), ("cuda:0", "cpu")]
    assert torch.empty(0, device="cuda").set_(storage).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="the devices must match"):
        torch.empty(0).set_(storage)


@pytest.mark.filterwarnings("ignore:.*constructors are no longer recommended")
def test_legacy_tensor_types(gpu):
    host, device = torch.FloatTensor(2), torch.cuda.FloatTensor(2)
    assert [isinstance(x, torch.FloatTensor) for x in (host, device, 1)] == [True, False, False]
    assert [isinstance(x, torch.cuda.FloatTensor) for x in (host, device, device.long())] == [
        False,
        True,
        False,
    ]
    assert (host.type(), device.type()) == ("torch.FloatTensor", "torch.cuda.FloatTensor")
    assert isinstance(device.to_sparse(), torch.cuda.sparse.FloatTensor)


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_the_default_tensor_type(gpu):
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    assert all(x.is_cuda for x in (torch.ones(1), torch.Tensor(1), torch.tensor([1]), nn.Linear(1, 1).weight))
    assert not torch.FloatTensor(1).is_cuda
    torch.set_default_tensor_type(torch.FloatTensor)
    assert not torch.ones(1).is_cuda


def test_a_storage_made_from_another_is_on_its_device(gpu):
    storage = torch.ones(2, device="cuda").untyped_storage()
    assert storage.new().device == storage[:4].device == storage.device
    assert storage[0] == 0
