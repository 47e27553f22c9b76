"""The list of code that touches tensors and never ran."""

import sys
import textwrap

import pytest

from torchstray.running import Program, RunOptions, run_program


@pytest.fixture
def not_run(tmp_path, monkeypatch):
    """Runs `train.py`, and gives the file, the title and the number of lines of each block that is listed."""
    monkeypatch.chdir(tmp_path)

    def not_run(train, steps=None, **others):
        for name, source in {"train": train, **others}.items():
            (tmp_path / f"{name}.py").write_text(f"import torch\n{textwrap.dedent(source)}")
        outcome = run_program(Program("train.py"), RunOptions(steps=steps))
        for name in others:
            sys.modules.pop(name)
        assert outcome.status == 0
        blocks = outcome.report.not_run
        return [
            (each.start.file[len(str(tmp_path)) + 1 :], each.title, each.end_line - each.start.line + 1)
            for each in blocks
        ]

    return not_run


def test_functions_and_branches_are_listed_once_and_other_code_is_not(not_run):
    helpers = """
        def validate(model):
            if model.training:
                model.eval()
        def greet():
            print("hello")
    """
    train = """
        import run_helpers
        model = torch.nn.Linear(2, 2)
        if torch.cuda.is_available():
            model.cuda()
        else:
            model.cpu()
        for epoch in range(2):
            if epoch == 10:
                torch.save(model.state_dict(), "late.pt")
            if epoch < 0:
                raise ValueError(f"{model} is wrong")
    """
    assert not_run(train, run_helpers=helpers) == [
        ("run_helpers.py", "def validate", 3),
        ("train.py", "if epoch == 10", 1),
    ]


def test_what_follows_the_step_limit_is_listed(not_run):
    train = """
        model = torch.nn.Linear(2, 2).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            optimizer.step()
        model.eval()
        print("done")
    """
    assert not_run(train, steps=1) == [("train.py", "model.eval()", 2)]


def test_a_function_whose_bytecode_names_a_cache_is_left_as_it_is(not_run, capsys):
    not_run("""
        class Data:
            def map(self, function):
                print(function.__code__.co_names, encode.__code__.co_names)
        def encode(row):
            return torch.tensor(row)
        def prepare(row):
            return encode(row).numpy()
        Data().map(prepare)
    """)
    assert capsys.readouterr().out == "('encode', 'numpy') ('torch', 'tensor')\n"
