import re
import textwrap

import pytest

from tests.short_loops import SHORT_LOOPS


@pytest.fixture
def marked(as_marked, small_card):
    return lambda source, **options: as_marked(
        SHORT_LOOPS + textwrap.dedent(source), **small_card(100), **options
    )


def test_a_sum_that_keeps_its_graphs_is_projected(marked):
    (finding,) = marked("""
        total = 0
        for step in cut(2000):
            train(lambda: model(x).sum(), optimizer, steps=1)
            error = model(x).mean()
            total += error  # error: memory-leak total
    """)
    step = re.search(r"runs out near step (\d+) of 2,000", finding.message)[1]
    assert int(step) == pytest.approx((100 - 17) * 4, rel=0.03)  # cuBLAS takes 16 MiB.
    assert finding.help == "total += error.detach()"


def test_the_attribute_that_a_hook_fills_is_blamed(marked):
    (finding,) = marked("""
        class Recorder:
            def __init__(self):
                self.seen = {"outputs": []}
            def __call__(self, module, inputs, output):
                self.seen["outputs"].append(output.detach())  # error: memory-leak self.seen['outputs']
        model.register_forward_hook(Recorder())
        for _ in cut(2000):
            model(x)
    """)
    assert finding.help == "self.seen['outputs'].append(output.detach().cpu())"


def test_a_state_that_is_never_detached_is_blamed(marked):
    marked("""
        hidden = ones(256, 256)
        for _ in cut(2000):
            hidden = (hidden + model(x)).tanh()  # error: memory-leak hidden
            loss = hidden.sum()
    """)


def test_results_that_are_joined_are_held_twice(marked):
    marked("""
        results = ones(0, 256)
        for _ in cut(250):
            results = torch.cat([results, model(x).detach()])  # error: memory-leak results
    """)


def test_a_leak_is_projected_over_the_epochs_too(marked):
    (finding,) = marked("""
        kept = []
        for epoch in cut(50, after=2):
            for step in cut(100):
                kept.append(model(x).detach())  # error: memory-leak kept
    """)
    assert "runs out near iteration 4 of 50" in finding.message


@pytest.mark.parametrize(
    ("before", "body"),
    [
        ("kept = []", "kept.append(model(x).sum().detach())"),
        ("kept = []", "kept.append(model(x).detach().cpu())"),
        ("kept = __import__('collections').deque(maxlen=50)", "kept.append(model(x))"),
        ("kept = []", "kept.append(model(x))\nif len(kept) > 50: kept.pop(0)"),
        ("kept = []", "kept.append(model(x))\nkept = kept[-50:]"),
        ("kept = []", "if len(kept) < 50:\n    kept.append(model(x))"),
        ("kept = {}", "kept[step % 50] = model(x)"),
        ("kept = 0", "kept += model(x).sum()\nif step % 100 == 50: kept = 0"),
        ("kept = []", "kept.append(model(x))\nif len(kept) == 50: break"),
        ("kept = []\ndef flush():\n    kept.clear()", "kept.append(model(x))\nif step % 50 == 9: flush()"),
        ("make = functools.lru_cache(50)(lambda _: model(x))", "make(step)"),
    ],
)
def test_what_stays_small_or_stops_growing_is_no_leak(marked, before, body):
    marked(f"{before}\nfor step in cut(2000):\n{textwrap.indent(body, '    ')}\n")


def test_a_ragged_last_batch_does_not_hide_a_leak(marked):
    marked("""
        kept = {}
        for step in cut(2000):
            batch = ones(4096 if step < 1999 else 1, 256)
            kept.setdefault("outputs", []).append(model(x))  # error: memory-leak kept
    """)


def test_a_list_that_each_epoch_starts_afresh_is_no_leak(marked):
    marked("""
        for epoch in cut(50, after=2):
            kept = []
            for step in cut(100):
                kept.append(model(x).detach())
    """)


def test_a_leak_that_fills_the_card_is_one_finding(marked):
    (finding,) = marked("""
        kept = []
        for step in range(30):
            train(lambda: model(x).sum(), optimizer, steps=1)
            kept.append(torch.empty(2**20, device="cuda"))  # error: memory-leak kept
    """)
    assert finding.raises.startswith("CUDA out of memory")


def test_growth_that_fits_is_in_the_line_on_memory(run, small_card):
    source = "kept = []\nfor step in cut(206):\n    kept.append(model(x).detach())\n"
    report = run(SHORT_LOOPS + source, **small_card(100)).report
    assert report.findings == ()
    assert "The cut iterations would keep 50 MiB more." in str(report)
