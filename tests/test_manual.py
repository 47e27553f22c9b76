"""The README, the docs and the examples say what the product does."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import torchstray
from torchstray.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FAULTS = {
    "same_device": {"unregistered-tensor", "unregistered-module", "device-mismatch"},
    "tpu_weights": {"stale-optimizer"},
    "buffer_alias": {"stale-alias"},
    "distribution": {"unregistered-distribution"},
    "cached_constant": {"unregistered-tensor"},
    "long_job": {"unregistered-tensor"},
    "resume": {"stale-optimizer"},
    "slow_gpu": {"repeated-transfer"},
}


def programs():
    """A Python block that starts with an import is a whole program. The others are fragments."""
    for page in PAGES:
        for number, block in enumerate(re.findall(r"```python\n(import .*?)```", page.read_text(), re.S)):
            yield pytest.param(block, id=f"{page.name}-{number}")


@pytest.fixture
def command(monkeypatch):
    monkeypatch.chdir(ROOT)
    return lambda line: CliRunner().invoke(main, shlex.split(line)[1:]).output


def examples():
    for path in sorted(ROOT.glob("examples/*.py")):
        yield pytest.param(path.stem, marks=[pytest.mark.slow] * (path.stem in ("long_job", "resume")))


@pytest.mark.parametrize("example", list(examples()))
def test_each_example_shows_its_fault_when_run_as_its_symptom_says(command, example):
    manual = "".join(page.read_text() for page in PAGES)
    line = re.search(rf"^torchstray (dry-)?run .*examples/{example}\.py$", manual, re.M)[0]
    assert set(re.findall(r"^(?:error|warning)\[([\w-]+)]", command(line), re.M)) == FAULTS[example]


def test_the_report_in_the_readme_is_a_real_one(command):
    line, shown = re.search(
        r"```console\n\$ (.*?)\n(.*?)```", (ROOT / "README.md").read_text(), re.S
    ).groups()
    # The last digit of a size differs between versions of torch.
    pattern = re.sub(r"\d(?=\\ GiB)", r"\\d", re.escape(shown)).replace(re.escape("...\n"), ".*")
    assert re.search(pattern, command(line), re.S)


@pytest.mark.parametrize("program", list(programs()))
def test_each_program_in_the_manual_runs(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(program, {"__name__": "manual"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_every_page_flag_and_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    commands = [main.get_command(None, name) for name in main.list_commands(None)]
    flags = [option.opts[0] for each in commands for option in each.params if option.opts[0].startswith("-")]
    assert [flag for flag in flags if flag not in manual] == []
    assert [
        name for name in torchstray.__all__ if f"`{name}" not in (ROOT / "docs/reference.md").read_text()
    ] == []
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
