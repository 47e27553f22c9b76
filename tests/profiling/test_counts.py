import pytest

from torchstray.report.profile import Counts


def test_a_training_loop(as_counted):
    profile = as_counted("""
        model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))
        model.cuda()  # to_device=4 bytes=4*(24+6+12+2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            x = torch.randn(8, 4).to("cuda")  # to_device=5 bytes=5*8*4*4
            loss = model(x).sum()  # ops=5*4 flops=5*2*8*(24+12)
            optimizer.zero_grad()
            # The seed, two products and a sum for the last layer, ReLU, a product and a sum for the first.
            loss.backward()  # ops=5*7 flops=5*2*8*(2*12+24)
            optimizer.step()  # ops=5
            loss.item()  # syncs=5
        model[2].weight.cpu()  # to_host=1 bytes=48
    """)
    assert (profile.steps, profile.unit, profile.steady_steps) == (5, "step", 4)
    assert profile.step.counts == Counts(to_device=1, bytes=128, syncs=1, ops=12, flops=1344)
    assert profile.before == Counts(to_device=5, bytes=176 + 128, ops=12, flops=1344)
    assert profile.after == Counts(to_host=1, bytes=48, syncs=1)


def test_views_and_allocations_launch_nothing(as_counted):
    as_counted("""
        x = torch.empty(4, 6, device="cuda")
        x.view(2, 12).t()[0].unsqueeze(0).expand(3, 2).detach(), x.reshape(24), x.chunk(2), x.shape
        x.to("cuda"), x.float(), x.contiguous(), torch.empty_like(x), x.unsqueeze_(0).squeeze_(0)
        x[:0] + 1
        torch.ones(3) @ torch.ones(3)
        x.zero_()  # ops=1
        x.t().reshape(24)  # ops=1
        x.to(torch.float16), x.double(), x.to("cuda", torch.int32)  # ops=3
        x * torch.tensor(2.0)  # ops=1
        x[0] = 1  # ops=1
    """)


def test_waits(as_counted):
    as_counted("""
        x = torch.arange(6.0, device="cuda")  # ops=1
        mask = x > 2  # ops=1
        x[0].item(), float(x[1]), bool(x[2]), f"{x[3]:.1f}"  # syncs=4
        x.tolist()  # syncs=1
        print(x, [x])  # syncs=2
        x.nonzero()  # syncs=1 ops=1
        x[mask]  # syncs=1 ops=1
        x[mask] = x[:3].clone()  # syncs=1 ops=2
        x[mask] = 0  # ops=1
        x.masked_select(mask), x.unique(), torch.equal(x, x)  # syncs=3 ops=3
        torch.cuda.synchronize(), torch.cuda.current_stream().synchronize()  # syncs=2
        F.one_hot(mask.long(), 2)  # ops=1+2
        host = torch.ones(3)
        host.sum().item(), host.tolist(), print(host), host[host > 0]
    """)


def test_copies(as_counted):
    as_counted(
        """
        x = torch.tensor([1.0, 2.0, 3.0], device="cuda")  # to_device=1 bytes=12
        x.copy_(torch.ones(3))  # to_device=1 bytes=12
        x[:2] = torch.ones(2)  # to_device=1 bytes=8
        torch.ones(5, dtype=torch.int64).cuda()  # to_device=1 bytes=40
        x.cpu(), torch.as_tensor(x, device="cpu")  # to_host=2 bytes=24
        x.to("cuda:1")  # to_device=1 bytes=12
        x[torch.tensor([0, 2])]  # to_device=1 bytes=16 ops=1
        x[[0, 2]]  # to_device=1 bytes=16 ops=1
        """,
        gpus=2,
    )


def test_saving_downloads_and_loading_uploads(as_counted):
    as_counted("""
        file = __import__("io").BytesIO()
        x = torch.empty(256, device="cuda")
        torch.save(x, file)  # to_host=1 bytes=1024
        file.seek(0)
        torch.load(file)  # to_device=1 bytes=1024
    """)


def test_a_gradient_is_copied_back_and_the_hosts_part_of_backward_is_free(as_counted):
    as_counted("""
        weight = torch.ones(4, 4, requires_grad=True)
        hidden = (weight @ weight).cuda()  # to_device=1 bytes=64
        loss = hidden.exp().cpu().sin().sum()  # ops=1 to_host=1 bytes=64
        loss.backward()  # to_device=1 to_host=1 bytes=128 ops=1
    """)


@pytest.mark.parametrize("options", ["", "dropout_p=0.5", "is_causal=True"])
def test_attention_is_one_kernel_whichever_way_the_cpu_runs_it(as_counted, options):
    as_counted(f"""
        q, k, v = (torch.randn(2, 3, 5, 8, device="cuda", requires_grad=True) for _ in "qkv")  # ops=3
        out = F.scaled_dot_product_attention(q, k, v, {options})  # ops=1 flops=2*(2*6*5*5*8)
        torch.autograd.grad(out, (q, k, v), out)  # ops=1 flops=5*(2*6*5*5*8)
    """)


def test_dropout_and_recurrent_layers_are_one_operation(as_counted):
    as_counted("""
        x = torch.ones(5, 2, 4, device="cuda")  # ops=1
        F.dropout(x, 0.5), F.dropout(x, 0.5, training=False)  # ops=1
        gru = nn.GRU(4, 3).cuda()  # to_device=4 bytes=4*(36+27+9+9)
        out, _ = gru(x)  # ops=1+1 flops=2*10*(36+27)
        torch.autograd.grad(out, list(gru.parameters()), out)  # ops=1 flops=2*2*10*(36+27)
    """)


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_inference(as_counted, mode):
    as_counted(f"""
        conv = nn.Conv2d(3, 4, 3, bias=False).cuda()  # to_device=1 bytes=4*108
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
        layer.cuda()  # to_device=12 bytes=4*172
        with torch.{mode}():
            images = torch.ones(2, 3, 5, 5, device="cuda")  # ops=1
            tokens = conv(images).flatten(2).mT  # ops=1 flops=2*(2*3*3)*108
            layer(tokens)  # ops=1 flops=2*18*(48+16+32+32)+2*4*9*9*4
    """)


def test_python_code_inside_backward_is_counted_once_on_its_own_line(as_counted):
    as_counted("""
        from torch.utils.checkpoint import checkpoint
        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)  # ops=1
            backward = staticmethod(lambda ctx, gradient: gradient * 2)  # ops=1
        def block(x):
            return x.exp()  # ops=2
        x = torch.ones(3, device="cuda", requires_grad=True)  # ops=1
        y = Double.apply(checkpoint(block, x, use_reentrant=False))
        torch.autograd.grad(y, x, y)  # ops=1
    """)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop"])
def test_a_default_optimizer_launches_what_its_foreach_form_does(profiled, name):
    def launches(options):
        report = profiled(f"""
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
            train(lambda: model(ones()).sum(), torch.optim.{name}(model.parameters(), lr=0.1, {options}))
        """)
        return next(line for line in report.profile.lines if line.location.line == 9).step.counts

    default = launches("")
    assert default == launches("foreach=True") == Counts(ops=default.ops)
    assert launches("foreach=False") == Counts(ops=4 * default.ops)


def test_with_no_optimizer_a_step_is_a_call_of_the_top_model(profiled):
    profile = profiled("""
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).cuda()
        for _ in range(70):
            nn.MSELoss()(model(ones()), ones())
    """).profile
    assert (profile.steps, profile.unit) == (70, "call of Sequential")
    assert profile.step.counts == Counts(ops=5, flops=64)


def test_a_single_step_is_told_from_its_set_up(profiled):
    profile = profiled(
        """
        model, x = nn.Linear(4, 4, bias=False).cuda(), ones()
        train(lambda: model(x).sum(), torch.optim.SGD(model.parameters()), steps=9)
        """,
        steps=1,
    ).profile
    assert profile.steps == 1
    assert profile.before == Counts(to_device=1, bytes=64, ops=1)
    assert profile.step.counts == Counts(ops=5, flops=128)


def test_values_are_those_of_a_run_without_the_profile(run, capsys):
    source = """
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.TransformerEncoderLayer(8, 2, 16), nn.GRU(8, 8)
        ).cuda()
        x = torch.randn(3, 4, 8).cuda()
        train(lambda: model(x)[0].square().mean(), torch.optim.AdamW(model.parameters()))
        print([parameter.tolist() for parameter in model.parameters()])
    """
    run(source)
    plain = capsys.readouterr().out
    run(source, profile=True)
    assert plain.startswith("[[[[")
    assert capsys.readouterr().out == plain
