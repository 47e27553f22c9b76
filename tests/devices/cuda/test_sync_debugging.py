import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")

WAITING = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.tensor([1.0], device="cuda"),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "host index": lambda x: x[torch.tensor([0, 1])],
    "classes": lambda x: torch.nn.functional.one_hot(x.long()),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
}


@pytest.mark.parametrize("call", WAITING.values(), ids=WAITING)
def test_a_wait_warns_or_fails(gpu, call):
    x = torch.ones(3, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
        call(x)
    torch.cuda.set_sync_debug_mode(1)
    assert torch.cuda.get_sync_debug_mode() == 1
    with pytest.warns(UserWarning, match="called a synchronizing CUDA operation"):
        call(x)
    torch.cuda.set_sync_debug_mode("default")
    call(x)


def test_a_step_that_never_waits_runs(gpu):
    model = torch.nn.Linear(3, 3).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(2):
        output = model(torch.ones(2, 3).to("cuda", non_blocking=True)) * torch.tensor(2.0)
        output[output > 0] = 0
        output.sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    torch.nn.functional.one_hot(output.argmax(1), 3)
    assert torch.ones(1).item() == 1
    assert not output.to("cpu", non_blocking=True).is_cuda


def test_an_unknown_mode_is_refused(gpu):
    with pytest.raises(RuntimeError, match="invalid value of debug_mode"):
        torch.cuda.set_sync_debug_mode("loud")
