"""A program sees what `python` would give it, and ends as it would there."""

import gc
import sys
import tracemalloc

import pytest

from torchstray.running import Program, RunOptions, UnusableProgramError, run_program

STRAY = """
        model = nn.Linear(4, 4).cuda()
        model(torch.ones(4))
"""


def test_arguments_path_and_main(run, tmp_path, capsys):
    before = sys.argv, sys.path[:], sys.modules["__main__"]
    run(
        "import sys, __main__; print(sys.argv[1:], sys.path[0], __name__, __main__.__file__)", "--steps", "-x"
    )
    assert capsys.readouterr().out == f"['--steps', '-x'] {tmp_path} __main__ {tmp_path / 'train.py'}\n"
    assert (sys.argv, sys.path, sys.modules["__main__"]) == before


@pytest.mark.parametrize("is_module", [True, False])
def test_a_package_runs_its_main(tmp_path, monkeypatch, capsys, is_module):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text("import sys; print(__name__, sys.argv[1:])")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "app", raising=False)
    assert run_program(Program("app", ("a",), is_module), RunOptions()).status == 0
    assert capsys.readouterr().out == "__main__ ['a']\n"


def test_a_missing_script_or_module_is_named():
    with pytest.raises(UnusableProgramError, match=r"nowhere\.py"):
        Program("nowhere.py")
    with pytest.raises(UnusableProgramError, match="No module named nowhere"):
        run_program(Program("nowhere", is_module=True), RunOptions())


@pytest.mark.parametrize(
    ("ending", "status", "printed"),
    [
        ("raise SystemExit", 0, ""),
        ("raise SystemExit(3)", 3, ""),
        ("raise SystemExit('bad data')", 1, "bad data"),
        ("raise KeyboardInterrupt", 130, ""),
        ("nn.Linear(3, 3).cuda()(ones())", 1, "shapes cannot be multiplied"),
        ("torch.cuda.CUDAGraph()", 2, "NotSimulatedError"),
    ],
)
def test_findings_survive_any_ending(run, capsys, ending, status, printed):
    outcome = run(f"{STRAY}        {ending}")
    stderr = capsys.readouterr().err
    assert (outcome.status, len(outcome.report.errors)) == (status, 1)
    assert printed in stderr
    assert "src/torchstray" not in stderr
    assert bool(outcome.report.caveats) == bool(status)


def test_a_syntax_error_has_no_traceback(run, capsys):
    assert run("def broken(:").status == 1
    assert capsys.readouterr().err.startswith('  File "')


def test_strict_stops_at_the_first_mismatch(run, capsys):
    outcome = run(f"{STRAY}        print('after')", strict=True)
    captured = capsys.readouterr()
    assert (outcome.status, len(outcome.report.errors), captured.out) == (1, 1, "")
    assert "RuntimeError: Expected all tensors" in captured.err


def test_steps_ends_a_training_that_catches_exceptions(run):
    outcome = run(
        """
        model = nn.Linear(4, 4).cuda()
        while True:
            try:
                train(lambda: model(ones()).sum(), torch.optim.SGD(model.parameters()))
            except Exception:
                pass
        """,
        steps=5,
    )
    assert (outcome.status, outcome.report.findings) == (0, ())
    assert outcome.report.summary.startswith("Ran 5 optimizer steps and ")


def test_a_thread_that_outlives_the_script_is_still_watched(run):
    outcome = run("""
        import threading
        threading.Timer(0.2, lambda: ones() + torch.ones(4)).start()
    """)
    assert len(outcome.report.errors) == 1


def test_a_program_that_never_uses_the_device_gets_no_clean_bill(run):
    (finding,) = run("torch.ones(4).sum()").report.findings
    assert (finding.severity, "never used" in finding.message) == ("warning", True)


def test_no_tensor_or_model_is_kept_alive(run, capsys):
    gc.disable()
    try:
        run("""
            import weakref
            def main():
                model, batch = nn.Linear(4, 4).cuda(), torch.ones(4)
                model.stray = torch.ones(4)
                optimizer = torch.optim.SGD([model.weight])
                (model(batch) * model.stray).sum().backward()
                optimizer.step()
                references = [weakref.ref(each) for each in (model, model.stray, model.bias, batch)]
                del model, batch
                print([reference() for reference in references])
            torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()  # Imports Dynamo, which leaves cycles.
            main()
        """)
    finally:
        gc.enable()
    assert capsys.readouterr().out == "[None, None, None, None]\n"


def test_repeats_of_one_mismatch_take_no_more_memory(run, capsys):
    tracemalloc.start()
    try:
        report = run("""
            import gc, sys, tracemalloc
            total, sizes = torch.zeros(4), []
            for _ in range(5):
                for _ in range(300):
                    total = total + torch.ones(4)
                    ones() * total
                gc.collect()
                sys._clear_type_cache()  # It keeps the names that torch's C++ looks up, up to a few thousand.
                sizes.append(tracemalloc.get_traced_memory()[0])
            # A leak shows in every interval, and a table of Python's that is resized in one.
            print(min(after - before for before, after in zip(sizes, sizes[1:])))
        """).report
    finally:
        tracemalloc.stop()
    assert len(report.findings) == 1
    assert int(capsys.readouterr().out) < 300 * 8  # Less than one pointer a repeat.
