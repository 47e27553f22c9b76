import pytest
import torch


class Box(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        box = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)
        box.held = inner
        return box

    def untyped_storage(self):
        return self.held.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def test_a_wrapper_subclass_may_override_its_storage(gpu):
    assert Box(torch.ones(2, device="cuda")).is_cuda


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("make", [torch.nested.nested_tensor, torch.nested.as_nested_tensor])
def test_a_strided_nested_tensor_has_a_device(gpu, make):
    on_cpu = [torch.ones(2), torch.ones(3)]
    on_gpu = [part.cuda() for part in on_cpu]
    made = [make(on_gpu), make(on_cpu, device="cuda"), make(on_cpu), make(on_gpu, device="cpu")]
    assert [each.to_padded_tensor(0).is_cuda for each in made] == [True, True, False, False]


@pytest.mark.filterwarnings("ignore:torch.sparse.SparseTensor", "ignore:Sparse invariant checks")
def test_a_legacy_sparse_tensor_is_where_its_values_are(gpu):
    indices, values = torch.tensor([[0, 1], [1, 0]]), torch.ones(2, device="cuda")
    assert torch.sparse.FloatTensor(indices.cuda(), values, torch.Size([2, 2])).to_dense().is_cuda
    assert not torch.sparse.FloatTensor(indices, values.cpu()).is_cuda
    with pytest.raises(RuntimeError, match="must match device of values"):
        torch.sparse.FloatTensor(indices, values)


def test_a_legacy_cuda_constructor_warns_once(gpu):
    with pytest.warns(UserWarning, match="no longer recommended") as given:
        torch.cuda.FloatTensor([1.0]), torch.cuda.LongTensor([1])
    assert len(given) == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_view_keeps_its_sizes_on_the_cpu(gpu):
    nested = torch.nested.as_nested_tensor(torch.ones(2, 3, device="cuda"))
    assert (nested.is_cuda, nested._nested_tensor_size().is_cuda) == (True, False)


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_a_dlpack_capsule_keeps_the_device(two_gpus, device):
    capsule = torch.utils.dlpack.to_dlpack(torch.ones(3, device=device)[1:])
    assert torch.from_dlpack(capsule).device == torch.device(device)
