"""What `--fix` keeps, refuses and leaves alone."""

import json

import pytest

UNMOVED = """
net = nn.Linear(2, 1).to(device)
x = torch.ones(3, 2)
print(net(x).sum().item())
"""


def test_the_account_shows_the_edit_and_what_was_proved(project):
    project.write(UNMOVED)
    result = project.torchstray("run", "--fix", "train.py")
    assert result.status == 0
    assert result.stderr.startswith("fixed[device-mismatch]: `x`")
    assert (
        "  --> train.py:7\n"
        "  - x = torch.ones(3, 2)\n"
        "  + x = torch.ones(3, 2, device=device)\n"
        "  proved: in another run it is gone, and nothing new is found. The values are the same.\n"
    ) in result.stderr
    assert "Fixed 1 finding in 1 file." in result.stderr


def test_diff_prints_a_patch_and_changes_no_file(project):
    project.write(UNMOVED + "torch.save(net.state_dict(), 'best.pt')\n")
    before = project.files()
    result = project.torchstray("run", "--diff", "train.py")
    assert result.status == 1
    assert result.stdout.startswith("--- train.py\n+++ train.py\n")
    assert "+x = torch.ones(3, 2, device=device)\n" in result.stdout
    assert project.files() == before


@pytest.mark.slow
def test_only_the_last_run_writes_and_prints(project):
    project.write(UNMOVED + "print('ran', file=open('log.txt', 'a'), flush=True)\n")
    result = project.torchstray("run", "--fix", "train.py")
    assert (project.folder / "log.txt").read_text() == "ran\n"
    assert len(result.stdout.splitlines()) == 1


def test_an_edit_that_changes_the_values_needs_the_flag(project):
    script = project.write("""
        total = torch.ones(2, device=device)
        view = total.numpy()
        view += 1
        print(total.sum().item())
        print(len(open(__file__).read()))
    """)
    before = script.read_text()
    result = project.torchstray("run", "--fix", "train.py")
    assert (result.status, script.read_text()) == (1, before)
    assert "it changes the program's values, so it needs --unsafe-fixes" in result.stderr
    result = project.torchstray("run", "--diff", "--unsafe-fixes", "train.py")
    assert "total.cpu().numpy()" in result.stdout
    assert "The values have changed." in result.stderr


@pytest.mark.slow
def test_an_edit_that_changes_what_is_trained_needs_the_flag(project):
    script = project.write("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.heads = [nn.Linear(2, 1)]
            def forward(self, x):
                return self.heads[0](x)
        Net().to(device)(torch.ones(2, device=device))
    """)
    before = script.read_text()
    result = project.torchstray("run", "--fix", "train.py")
    assert (result.status, script.read_text()) == (1, before)
    assert "left[unregistered-module]" in result.stderr
    assert "its edit is unsafe, so it needs --unsafe-fixes" in result.stderr


def test_an_edit_that_breaks_a_later_line_is_not_kept(project):
    script = project.write("""
        x = torch.ones(2, device=device).numpy()
        assert "cp" + "u()" not in open(__file__).read(), "a later line"
    """)
    before = script.read_text()
    result = project.torchstray("run", "--fix", "--unsafe-fixes", "train.py")
    assert (result.status, script.read_text()) == (1, before)
    assert "the program then fails: AssertionError: a later line" in result.stderr


@pytest.mark.parametrize("folder", ["site-packages", "libs"])
def test_an_installed_library_is_never_edited(project, folder):
    project.write("def show(x):\n    return x.numpy()\n", f"{folder}/plots.py")
    if folder == "libs":
        (project.folder / "libs/plots-1.0.dist-info").mkdir()
    project.write(f"""
        import sys
        sys.path.append({folder!r})
        import plots
        plots.show(torch.ones(2, device=device))
    """)
    library = project.folder / folder / "plots.py"
    before = library.read_text()
    result = project.torchstray("run", "--fix", "--unsafe-fixes", "train.py")
    assert "[device-mismatch]" in result.stderr
    assert library.read_text() == before


def test_an_imported_file_is_fixed_and_an_ignored_line_is_not(project):
    model = project.write("def shift(x):\n    return x + torch.ones(2)\n", "model.py")
    script = project.write("""
        from model import shift
        shift(torch.ones(2, device=device)).numpy()  # torchstray: ignore
    """)
    before = script.read_text()
    assert project.torchstray("run", "--fix", "train.py").status == 0
    assert "torch.ones(2, device=x.device)" in model.read_text()
    assert script.read_text() == before


def test_a_notebook_keeps_its_other_bytes(project):
    cells = [
        ("markdown", "# Tour"),
        ("code", "%matplotlib inline\nimport torch\ndevice = 'cuda'"),
        ("code", "net = torch.nn.Linear(2, 1).to(device)\nx = torch.ones(3, 2)"),
        ("code", "net(x).detach().numpy()"),
    ]
    content = [{"cell_type": kind, "source": text.splitlines(True)} for kind, text in cells]
    before = json.dumps({"cells": content, "nbformat": 4}, indent=3)
    (notebook := project.folder / "tour.ipynb").write_text(before)
    result = project.torchstray("run", "--fix", "tour.ipynb")
    assert result.status == 0, result.stderr
    assert "tour.ipynb:cell 3:2" in result.stderr
    expected = before.replace("(3, 2)", "(3, 2, device=device)").replace(".numpy", ".cpu().numpy")
    assert notebook.read_text() == expected


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--unsafe-fixes", "train.py"], "--unsafe-fixes needs --fix or --diff"),
        (["--fix", "--repair", "train.py"], "do not work with --repair"),
        (["--fix", "-m", "absent"], "No module named absent"),
    ],
)
def test_wrong_usage_names_its_cause(project, words, complaint):
    project.write(UNMOVED)
    result = project.torchstray("run", *words)
    assert (result.status, complaint in result.stderr) == (2, True), result.stderr


@pytest.mark.slow
def test_a_spawned_child_runs_the_edited_source(project):
    script = project.write("""
        def work(rank):
            net = nn.Linear(2, 1).to(device)
            net(torch.ones(3, 2))
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=1)
    """)
    assert project.torchstray("run", "--fix", "train.py").status == 0
    assert "torch.ones(3, 2, device=device)" in script.read_text()


@pytest.mark.slow
def test_trials_are_new_processes_where_a_fork_is_not_safe(project, monkeypatch):
    from click.testing import CliRunner

    from torchstray.cli import main

    project.write(UNMOVED)
    monkeypatch.chdir(project.folder)
    assert (
        "+x = torch.ones(3, 2, device=device)"
        in CliRunner().invoke(main, ["run", "--diff", "train.py"]).stdout
    )


@pytest.mark.slow
def test_dry_run_fixes_a_late_fault_and_changes_no_other_file(project):
    script = project.write("""
        from torch.utils.data import DataLoader, TensorDataset
        net = nn.Linear(2, 1).to(device)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        data = TensorDataset(torch.randn(800_000, 2), torch.randn(800_000, 1))
        for x, y in DataLoader(data, 8):
            F.mse_loss(net(x), y).backward()
            opt.step()
        for fold in range(30):
            print("fold", fold)
        torch.save(net.weight.detach().numpy(), "weights.pt")
    """)
    result = project.torchstray("dry-run", "--fix", "--whole", "train.py:13", "train.py")
    assert result.status == 0, result.stderr
    assert "x, y = x.to(device), y.to(device)" in script.read_text()
    assert "net.weight.detach().cpu().numpy()" in script.read_text()
    assert result.stdout.count("fold") == 30
    assert list(project.files()) == [script]
