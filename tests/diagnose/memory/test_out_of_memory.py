import re

import pytest

from torchstray.report.memory import Fit, MemoryKind

MIB = 2**20
TRAINING = """
    model = nn.Sequential(nn.Linear(4, 1024), nn.ReLU(), nn.Linear(1024, 1)).cuda()
    batch_size = {}  # {}
    train(lambda: model(ones(batch_size, 4)).sum(), torch.optim.Adam(model.parameters()), steps=2)
    print("finished")
"""


def test_the_run_goes_on_and_the_batch_that_is_advised_fits(as_marked, small_card, capsys):
    (finding,) = as_marked(TRAINING.format(2**20, "error: out-of-memory"), **small_card(4096))
    assert "finished" in capsys.readouterr().out
    assert finding.raises.startswith("CUDA out of memory. Tried to allocate")
    assert "activations" in finding.detail
    assert "--gpu-model " in finding.detail
    advised = int(re.match(r"batch_size = (\d+)", finding.help)[1])
    assert 2**17 <= advised < 2**20
    as_marked(TRAINING.format(advised, ""), **small_card(4096))


def test_a_peak_in_backward_is_blamed_on_the_forward_line(as_marked, small_card):
    source = """
        z = nn.Linear(4, 256).cuda()(ones(512, 4))
        distances = (z[:, None] - z[None]).pow(2).sum(-1)  # error: out-of-memory
        distances.mean().backward()
    """
    as_marked(source, **small_card(700))


def test_the_peak_is_sorted_by_kind(run, small_card):
    source = """
        model = nn.Linear(1024, 1024, bias=False).cuda()
        train(lambda: model(ones(1, 1024)).sum(), torch.optim.Adam(model.parameters()))
    """
    (memory,) = run(source, **small_card(100)).report.memory
    kinds = MemoryKind.WEIGHTS, MemoryKind.GRADIENTS, MemoryKind.OPTIMIZER
    assert [round(memory.by_kind[kind] / MIB) for kind in kinds] == [4, 4, 12]
    assert (memory.fit, sum(memory.by_kind.values())) == (Fit.FITS, memory.peak_allocated)
    assert max(sum(sample.by_kind.values()) for sample in memory.timeline) == memory.peak_allocated


def test_when_no_batch_fits_the_optimizer_is_blamed(as_marked, small_card):
    source = """
        model = nn.Linear(2048, 1536, bias=False).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        model(ones(8, 2048)).sum().backward()
        optimizer.step()  # error: out-of-memory
    """
    (finding,) = as_marked(source, **small_card(50))
    assert "No batch size would fit" in finding.detail
    assert "LoRA" in finding.help


def test_a_fused_optimizer_is_advised_where_it_is_enough(as_marked, small_card):
    source = """
        model = nn.Linear(8192, 8192, bias=False).cuda()  # 256 MiB
        optimizer = torch.optim.Adam(model.parameters(){})
        model(ones(8, 8192)).sum().backward()
        optimizer.step()  # {}
    """
    (finding,) = as_marked(source.format("", "error: out-of-memory"), **small_card(1150))
    assert "fused=True" in finding.help
    as_marked(source.format(", fused=True", ""), **small_card(1150))


def test_an_evaluation_that_records_its_graph_is_blamed_for_that(as_marked, small_card):
    source = """
        model = nn.Sequential(nn.Linear(4, 1024), *(nn.Tanh() for _ in range(12))).cuda().eval()
        model(ones(1024, 4))  # error: out-of-memory
    """
    assert "no_grad" in as_marked(source, **small_card(30))[0].help


@pytest.mark.parametrize(("mebibytes", "mark"), [(90, ""), (98, "warning"), (102, "warning"), (110, "error")])
def test_a_peak_near_the_capacity_is_a_warning(as_marked, small_card, mebibytes, mark):
    comment = f"# {mark}: out-of-memory" * bool(mark)
    as_marked(f"torch.empty({mebibytes} * 2**18, device='cuda')  {comment}", **small_card(100))


@pytest.mark.parametrize(
    "handler",
    [
        "except torch.cuda.OutOfMemoryError:",
        "except RuntimeError:",
        "except Exception as error:\n                if 'out of memory' not in str(error): raise",
    ],
)
def test_a_search_for_a_batch_size_gets_the_real_error(run, small_card, capsys, handler):
    source = f"""
        size = 64
        while True:
            try:
                nn.Identity()(torch.empty(size, 2**18, device="cuda"))
                break
            {handler}
                size //= 2
        print(size)
    """
    report = run(source, **small_card(20)).report
    assert capsys.readouterr().out == "16\n"
    assert [(finding.severity, finding.rule) for finding in report.findings] == [("note", "out-of-memory")]
    assert report.memory[0].fit is Fit.FITS


def test_a_handler_for_everything_does_not_hide_the_need(as_marked, small_card):
    source = """
        try:
            torch.empty(2**24, device="cuda")  # error: out-of-memory
        except Exception as error:
            print("failed:", error)
    """
    as_marked(source, **small_card(20))


def test_an_error_that_the_handler_passes_on_is_a_finding(as_marked, small_card):
    source = """
        try:
            torch.empty(2**24, device="cuda")  # error: out-of-memory
        except torch.OutOfMemoryError:
            if True:
                raise
    """
    as_marked(source, status=1, **small_card(20))


def test_strict_stops_where_the_card_would(as_marked, small_card):
    as_marked("torch.empty(2**24, device='cuda')  # error: out-of-memory", 1, strict=True, **small_card(20))


def test_a_run_that_asks_for_no_verdict_tracks_nothing(run):
    assert run("ones().sum()").report.memory == ()


@pytest.mark.parametrize(("rows", "mark"), [(40_000, "warning"), (80_000, "error")])
def test_a_compiled_model_may_need_less(as_marked, small_card, rows, mark):
    source = f"""
        model = torch.compile(nn.Sequential(nn.Linear(4, 4096), nn.Tanh()).cuda())
        batch_size = {rows}  # {mark}: out-of-memory
        model(ones(batch_size, 4))
    """
    assert "torch.compile" in as_marked(source, **small_card(1024))[0].detail
