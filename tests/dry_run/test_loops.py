"""Which iterations of a loop run."""

import pytest

from torchstray.dry_run.job import Plan
from torchstray.report.finding import Location


@pytest.mark.parametrize(
    ("iterable", "expected"),
    [
        ("range(10**12)", [0, 1, 10**12 - 1]),
        ("reversed(range(1000))", [999, 998, 0]),
        ("list(range(1000))", [0, 1, 999]),
        ("enumerate(range(5, 1000), start=1)", [[1, 5], [2, 6], [995, 999]]),
        ("zip(range(100), range(5000))", [[0, 0], [1, 1], [99, 99]]),
        ("itertools.islice(range(5000), 100)", [0, 1, 99]),
        ("(2 * each for each in range(1000))", [0, 2, 4]),
        ("itertools.count(7)", [7, 8, 9]),
        ("['a', 'b', 'c', 'd', 'e']", list("abcde")),
        ("enumerate(dict.fromkeys('abcde'))", [list(each) for each in enumerate("abcde")]),
        ("dict.fromkeys(range(1000)).keys()", [0, 1, 999]),
    ],
)
def test_a_training_loop_runs_its_first_iterations_and_its_last(shortened, iterable, expected):
    result = shortened(f"""
        for item in {iterable}:
            train()
            seen.append(item)
    """)
    assert result.seen == expected


def test_a_progress_bar_can_be_looped_over_twice(shortened):
    pytest.importorskip("tqdm")
    result = shortened("""
        from tqdm import tqdm
        bar = tqdm(range(1000), disable=True)
        for _ in "ab":
            for step in bar:
                train()
                seen.append(step)
    """)
    assert result.seen == [0, 1, 999] * 2


def test_a_generator_skips_to_its_last_item_and_finishes(shortened):
    result = shortened("""
        def batches():
            for start in range(0, 1003, 10):
                yield min(10, 1003 - start)
            seen.append("end")
        for size in batches():
            train()
            seen.append(size)
    """)
    assert (result.seen, result.cuts) == ([10, 10, 3, "end"], {6: (3, 101)})


def test_loops_that_do_no_work_or_walk_through_layers_are_whole(shortened):
    result = shortened("""
        for each in range(500):
            seen.append(each)
        layers, activation = [nn.Linear(2, 2) for _ in range(40)], nn.ReLU()
        for depth in range(40):
            seen.append(len(activation(layers[depth](torch.ones(2)))))
    """)
    assert (len(result.seen), result.cuts) == (540, {})


@pytest.mark.parametrize(("count", "ran"), [(100, 100), (100_000, 52)])
def test_evaluation_is_whole_if_that_is_quick(shortened, count, ran):
    source = f"""
        for each in range({count}):
            seen.append(infer().dim())
    """
    assert len(shortened(source, seconds_each=0.01).seen) == pytest.approx(ran, abs=2)


def test_else_break_and_continue_keep_their_meaning(shortened):
    result = shortened("""
        for step in range(1000):
            train()
            continue
        else:
            seen.append("for")
        items = [1, 2, 3]
        while (item := items.pop()) != 1:
            seen.append(item)
        while items:
            print()
        else:
            seen.append("while")
    """)
    assert result.seen == ["for", 3, 2, "while"]


@pytest.mark.parametrize(
    ("comment", "line"), [("  # torchstray: whole", None), ("", 2), ("", 0)], ids=["comment", "line", "file"]
)
def test_a_loop_can_be_kept_whole(shortened, comment, line):
    source = f"""
        for step in range(20):{comment}
            train()
            seen.append(step)
    """
    whole = () if line is None else (Location("job.py", line),)
    assert shortened(source, whole=whole).seen == list(range(20))


def test_a_job_that_resumes_from_its_last_step_trains_on(shortened, tmp_path):
    source = """
        for step in range(1000, 1000):
            seen.append(step)
    """
    plan = Plan(resumed_loops=frozenset([Location(str(tmp_path / "job.py"), 2)]))
    assert shortened(source, plan=plan).seen == [998, 999]


def test_a_leak_is_projected_over_the_skipped_iterations(shortened):
    result = shortened("""
        kept = []
        for step in range(2000):
            train()
            kept.append(torch.ones(2**25, device="cuda"))
    """)
    (finding,) = result.report.errors
    assert (finding.rule, finding.line) == ("memory-leak", 5)
    assert "of 2,000" in finding.message


def test_scripted_and_exported_code_is_unharmed(shortened):
    result = shortened("""
        class Repeat(nn.Module):
            def forward(self, x):
                for step in range(3):
                    if step % 2 == 0:
                        x = x.add(1)
                return x
        seen.append(torch.jit.script(Repeat())(torch.zeros(1)).item())
        seen.append(torch.fx.symbolic_trace(Repeat())(torch.zeros(1)).item())
    """)
    assert result.seen == [2, 2]


def test_a_slow_loop_over_weights_is_whole(shortened):
    result = shortened(
        """
        for weight in nn.Sequential(*(nn.Linear(2, 2) for _ in [0] * 100)).cuda().parameters():
            seen.append(nn.init.normal_(weight).dim())
    """,
        seconds_each=10,
    )
    assert len(result.seen) == 200


def test_a_comprehension_that_samples_is_cut(shortened):
    result = shortened("""
        seen += [(infer(), each)[1] for each in range(50_000)]
    """)
    assert result.seen == [0, 1, 49_999]


@pytest.mark.parametrize("has_own_hook", [False, True])
def test_a_compiled_model_warns_only_of_the_programs_own_global_hooks(shortened, has_own_hook):
    result = shortened(f"""
        import contextlib, warnings
        hooked = nn.modules.module.register_module_forward_hook if {has_own_hook} else contextlib.nullcontext
        with hooked(lambda *_: None), warnings.catch_warnings(record=True, action="always") as given:
            torch.compile(model)(torch.ones(2, device="cuda"))
        seen.append(any("global hooks" in str(each.message) for each in given))
    """)
    assert result.seen == [has_own_hook]


def test_a_loop_that_only_drains_a_generator_is_cut(shortened):
    result = shortened("""
        def denoised():
            for time in list(range(1000))[::-1]:
                yield time, infer()
        for time, _ in denoised():
            seen += [time]
    """)
    assert result.seen == [999, 998, 0]
