"""Each refusal is one finding on the line to change, the run goes on, and its help works."""

import textwrap

import pytest
import torch

from tests.inline_programs import PRELUDE

FAULTS = {
    "integer product": """
        links = ones(3, 3).long()
        paths = links @ links[:, :2]  # error: unsupported-dtype
        assert paths.dtype is torch.int64
    """,
    "inverse of 16 bits": """
        inverse = torch.linalg.inv(torch.eye(2, device="cuda").half())  # error: unsupported-dtype
    """,
    "eigenvalues in 16 bits": """
        x = ones(2, 2).bfloat16()
        values = torch.linalg.eigvalsh(x)  # error: unsupported-dtype
    """,
    "sparse product in 16 bits": """
        links, x = torch.eye(2).half().to_sparse().cuda(), ones().half()
        y = torch.sparse.mm(links, x)  # error: unsupported-dtype
    """,
    "16-bit input of a float32 norm": """
        norm, x = nn.LayerNorm(4).cuda(), ones().bfloat16()
        y = norm(x)  # error: unsupported-dtype
    """,
    "float32 mask": """
        q, bias = ones(1, 1, 4, 8).half(), ones(4, 4)
        F.scaled_dot_product_attention(q, q, q, attn_mask=bias)  # error: unsupported-dtype
    """,
    "no kernel": """
        x = ones()
        counts, edges = torch.histogram(x.flatten(), bins=2)  # error: unsupported-operation
    """,
    "no kernel, in place": """
        x = ones()
        x.apply_(lambda value: value + 1)  # error: unsupported-operation
        assert x.sum() == 16
    """,
    "pinned on the device": """
        x = torch.zeros(2, device="cuda", pin_memory=True)  # error: unsupported-operation
    """,
    "only flash attention": """
        from torch.nn.attention import SDPBackend, sdpa_kernel
        layer, x = nn.MultiheadAttention(8, 1).cuda(), ones(3, 2, 8)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # error: unsupported-operation
            layer(x, x, x, need_weights=False)
    """,
    "penalty through attention": """
        q = ones(1, 1, 4, 8).requires_grad_()
        out = F.scaled_dot_product_attention(q, q, q)  # error: unsupported-operation
        (slope,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
        slope.square().sum().backward()
    """,
    "penalty through a GRU": """
        gru, x = nn.GRU(4, 4).cuda(), ones().requires_grad_()
        out, _ = gru(x)  # error: unsupported-operation
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        slope.square().sum().backward()
    """,
    "cross entropy under autocast": """
        net, target = nn.Linear(4, 4).cuda(), ones()
        with torch.autocast("cuda"):
            chance = net(ones()).sigmoid()
            loss = nn.BCELoss()(chance, target)  # error: unsafe-mixed-precision
        loss.backward()
    """,
    "scaler on float16": """
        net = nn.Linear(4, 4).to(torch.float16)  # error: unsafe-mixed-precision
        net.cuda()
        optimizer, scaler = torch.optim.SGD(net.parameters()), torch.amp.GradScaler()
        with torch.autocast("cuda"):
            scaler.scale(net(ones()).sum()).backward()
        scaler.step(optimizer)
    """,
    "scaler on bfloat16": """
        net = nn.Linear(4, 4).cuda().bfloat16()
        scaler = torch.amp.GradScaler("cuda")  # error: unsafe-mixed-precision
        scaler.scale(net(ones().bfloat16()).sum()).backward()
        scaler.step(torch.optim.SGD(net.parameters()))
    """,
    "overflow": """
        LEAST, scores = -1e9, ones().half()
        scores.masked_fill(ones() > 0, -torch.inf)
        scores = scores.masked_fill(ones() > 0, LEAST)  # error: unsafe-mixed-precision
    """,
    "sliced LSTM state": """
        lstm, state = nn.LSTM(4, 4, 2).cuda(), (ones(2, 3, 4)[:, :2], ones(2, 3, 4)[:, :2])
        out, state = lstm(ones(5, 2, 4), state)  # error: non-contiguous-tensor
    """,
    "view of attention": """
        q = ones(2, 3, 4, 8)
        out = F.scaled_dot_product_attention(q, q, q).view(6, 4, 8)  # error: non-contiguous-tensor
    """,
}
ON_MPS = {
    "float64 from NumPy": """
        import numpy as np
        rewards = torch.from_numpy(np.ones(4)).to("mps")  # error: unsupported-dtype
        total = (rewards.cumsum(0) * 2).sum().item()
    """,
    "float64 list of rewards": """
        import numpy as np
        rewards = torch.tensor(np.ones(4), device="mps")  # error: unsupported-dtype
    """,
    "float64 by name": """
        total = torch.zeros(2, dtype=torch.float64, device="mps")  # error: unsupported-dtype
        total + torch.ones(2, dtype=total.dtype, device="mps")
    """,
    "a loss with no kernel": """
        net, loss = nn.Linear(2, 2).to("mps"), nn.MultiMarginLoss()
        x, labels = torch.ones(1, 2, device="mps"), torch.tensor([1], device="mps")
        loss(net(x), labels).backward()  # error: unsupported-operation
    """,
    "float64 buffer": """
        net = nn.Linear(2, 2)
        net.register_buffer("scale", torch.ones(2).double())
        net.to("mps")  # error: unsupported-dtype
    """,
    "no kernel on MPS": """
        x = torch.ones(1, 1, 4, 4, 4, device="mps", requires_grad=True)
        y = nn.AdaptiveMaxPool3d(2)(x)  # error: unsupported-operation
        (y * x.mean()).sum().backward()
    """,
    "no backward kernel": """
        x = torch.ones(1, 1, 8, 8, device="mps", requires_grad=True)
        y = F.interpolate(x, size=4, mode="bicubic", antialias=True)  # error: unsupported-operation
        y.sum().backward()
    """,
    "uneven pooling": """
        pool, x = nn.AdaptiveAvgPool2d(3), torch.ones(1, 1, 4, 4, device="mps")
        y = pool(x)  # error: unsupported-operation
    """,
    "type by name": """
        x = torch.ones(2, device="mps")
        mask = torch.ones(2).bool().type(x.type())  # error: unsupported-operation
    """,
}
if torch.__version__ >= "2.14":  # It has the kernel.
    del ON_MPS["no backward kernel"]
PASTED_BEFORE = {
    "eval mode": """
        class Tagger(nn.Module):
            def __init__(self):
                super().__init__()
                self.lstm = nn.LSTM(4, 4)
            def forward(self, x):
                return self.lstm(x)[0]
        tagger = Tagger().cuda().eval()
        out = tagger(ones())  # error: backward-in-eval-mode
        out.sum().backward()
    """,
    "nondeterministic backward": """
        torch.use_deterministic_algorithms(True)
        x = ones(1, 1, 4, 4).requires_grad_()
        small = F.interpolate(x, size=3, mode="bicubic")  # error: nondeterministic-operation
        small.sum().backward()
    """,
    "collective on a transpose": """
        import torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        stats = ones().T
        dist.all_reduce(stats)  # error: non-contiguous-tensor
        dist.destroy_process_group()
    """,
}


@pytest.fixture(autouse=True)
def _deterministic_mode_off():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:.*deterministic implementation")
@pytest.mark.parametrize("name", FAULTS | ON_MPS | PASTED_BEFORE)
def test_the_line_is_blamed_and_its_help_works(name, as_marked):
    source = textwrap.dedent((FAULTS | ON_MPS | PASTED_BEFORE)[name])
    device = "mps" if name in ON_MPS else "cuda"
    (finding,) = as_marked(source, device=device)
    assert finding.raises
    assert finding.used_at
    lines = source.splitlines()
    index = finding.line - 1 - PRELUDE.count("\n")
    line = lines[index].partition("  # ")[0]
    pasted = textwrap.indent(finding.help, " " * (len(line) - len(line.lstrip())))
    lines[index] = f"{pasted}\n{line}" if name in PASTED_BEFORE else pasted
    as_marked("\n".join(lines), device=device)


def test_a_refusal_in_backward_shows_both_lines(as_marked):
    (finding,) = as_marked(PASTED_BEFORE["nondeterministic backward"])
    assert finding.used_at.line == finding.line + 1


def test_a_call_that_is_tried_with_a_fallback_is_no_finding(as_marked):
    as_marked("""
        from torch.nn.attention import SDPBackend, sdpa_kernel
        q = ones(1, 1, 4, 8)
        try:
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                out = F.scaled_dot_product_attention(q, q, q)
        except RuntimeError:
            out = None
        assert out is None
    """)


@pytest.mark.filterwarnings("ignore:.*fall back")
def test_the_fallback_variable_must_be_set_before_torch_is_imported(as_marked, monkeypatch):
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "0")
    program = """
        import os
        os.environ["PYTORCH_ENABLE_MPS_FALLBACK"] = "1"
        torch.linalg.eig(torch.eye(2, device="mps"))"""
    (finding,) = as_marked(program + "  # error: unsupported-operation", device="mps")
    assert "too late" in finding.detail
    as_marked(program, device="mps")  # It is set from the start now.


def test_a_program_that_looks_for_another_device_is_told_which_to_simulate(run):
    report = run('torch.ones(1, device="mps" if torch.backends.mps.is_available() else "cpu")').report
    assert report.findings[0].help.startswith("--device mps")
