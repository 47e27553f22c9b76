"""Every model in `cases/` is linted, and the verdict is held against a run on the simulator."""

import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest

import torchstray

if HAS_TORCH := find_spec("torch") is not None:
    import torch

needs_torch = pytest.mark.skipif(not HAS_TORCH, reason="runs the model, which needs torch")
CASES = list(runpy.run_path(str(Path(__file__).with_name("case_files.py")))["read_cases"]())


def cases(wanted):
    return pytest.mark.parametrize("case", [pytest.param(c, id=c.name) for c in CASES if wanted(c)])


def has_fix(case):
    return bool(case.flags & {"safe", "unsafe"})


def run(source, device, warm):
    """The model and its output after a move to `device`."""
    names = {}
    exec(source, names)
    torch.manual_seed(0)
    model, x = (names.get("build") or names["Net"])(), torch.randn(3, 4)
    if warm:
        model(x)
    return model, model.to(device)(x.to(device))


def trained_by(output):
    seen, todo = set(), [output.grad_fn]
    while todo:
        node = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            todo += [parent for parent, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def fault_on_cuda(source, original, warm):
    """How the model goes wrong on the device, if it does. Any other failure is raised."""
    _, expected = run(original, "cpu", warm)
    with torchstray.simulate("cuda"):
        try:
            model, output = run(source, "cuda", warm)
        except (RuntimeError, TypeError) as error:
            if not any(note.startswith("torchstray: ") for note in getattr(error, "__notes__", ())):
                raise  # Only a mix of devices gets a note that explains it.
            return str(error)
        if output.device.type != "cuda":
            return "its output is on the CPU"
        trained = {id(each) for each in trained_by(output)}
        if not trained <= set(map(id, model.parameters())) or len(trained) != len(trained_by(expected)):
            return "other tensors get gradients than its parameters"
        return None if torch.equal(output.cpu(), expected) else "its output differs"


@cases(lambda case: True)
def test_blames_the_marked_lines(case, lint):
    assert {(finding.line, finding.rule) for finding in lint(case.source).findings} == case.blamed


@needs_torch
@cases(lambda case: not case.blamed and "static" not in case.flags)
def test_silent_model_works_even_after_a_call_on_the_cpu(case):
    assert fault_on_cuda(case.source, case.source, warm=True) is None


@needs_torch
@cases(lambda case: case.blamed and not case.flags & {"static", "unseen"})
def test_blamed_model_is_broken(case):
    assert fault_on_cuda(case.source, case.source, "warm" in case.flags) is not None


@cases(lambda case: not has_fix(case))
def test_no_edit_where_none_is_sure(case, lint):
    assert lint(case.source).fixed().decode() == case.source


@cases(has_fix)
def test_fix_mends_the_model(case, lint):
    if "unsafe" in case.flags:
        assert lint(case.source).fixed(unsafe=False).decode() == case.source
    linted = lint(case.source)
    fixed = linted.fixed(unsafe="unsafe" in case.flags).decode()
    assert not linted.findings, fixed
    assert fixed.count("#") == case.source.count("#")
    if HAS_TORCH and "static" not in case.flags:
        assert fault_on_cuda(fixed, case.source, "warm" in case.flags) is None


@needs_torch
@cases(lambda case: "safe" in case.flags and "static" not in case.flags)
def test_safe_fix_keeps_checkpoint_keys(case, lint):
    before, _ = run(case.source, "cpu", warm=False)
    after, _ = run(lint(case.source).fixed(unsafe=False), "cpu", warm=False)
    assert list(after.state_dict()) == list(before.state_dict())


def test_help_takes_the_device_where_the_fix_does(lint):
    source = (
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self, vocabulary):\n"
        "        super().__init__()\n"
        "        self.vocabulary = vocabulary\n"
        "        self.embed = torch.nn.Embedding(9, 4)\n"
        "    def forward(self, word):\n"
        "        return self.embed(torch.tensor([self.vocabulary[word]]))\n"
    )
    (finding,) = lint(source).findings
    assert "next(self.parameters()).device" in finding.help
    assert finding.help in lint(source).fixed().decode()


def test_dimensions_of_another_stray_are_no_proof(lint):
    source = (
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self, settings):\n"
        "        super().__init__()\n"
        "        self.leak = torch.tensor(settings.leak)\n"
        "        self.state = torch.zeros(4)\n"
        "    def forward(self, x: torch.Tensor):\n"
        "        return x + self.leak * self.state\n"
    )
    assert [each.severity for each in lint(source).findings] == ["warning", "error"]
