import shutil
from pathlib import Path

import pytest

from torchstray import Severity
from torchstray.report.baseline import load_baseline
from torchstray.report.choices import SettingError
from torchstray.report.sources import Sources
from torchstray.rules import Rule

VERSION_1 = Path(__file__).parent / "fixtures/baseline_v1.json"


@pytest.fixture
def file(project):
    return Path(shutil.copy(VERSION_1, project / "known.json"))


def new(file, *findings, command="check"):
    return load_baseline(file, command).new(findings, Sources())


def test_version_1_is_read_and_counts_duplicates(file, finding):
    assert new(file, finding(), finding()) == []
    assert new(file, finding(), finding(), finding()) == [finding()]


def test_version_1_is_written(project, finding):
    empty = load_baseline(project / "new.json", "check", missing_ok=True)
    empty.accepting([finding(), finding(), finding(severity=Severity.NOTE)], set(Rule), Sources()).write()
    assert (project / "new.json").read_text() == VERSION_1.read_text()


def test_it_survives_moved_lines_new_spacing_and_new_wording(file, finding, project):
    (project / "train.py").write_text("\n\n\n\tself.eye  =  torch.eye( 3 )\r\n")
    assert new(file, finding(line=4, message="reworded")) == []


@pytest.mark.parametrize(
    "change", [{"line": 3}, {"path": "other"}, {"rule": Rule.SPLIT_TIE}, {"file": "b.py"}, {"file": None}]
)
def test_another_finding_is_new(file, finding, change):
    assert new(file, finding(**change)) == [finding(**change)]


def test_writing_keeps_what_other_commands_and_unselected_rules_accepted(file, finding):
    assert new(file, finding(), command="run") == [finding()]
    load_baseline(file, "run").accepting([], set(Rule), Sources()).write()
    load_baseline(file, "check").accepting([], {Rule.SPLIT_TIE}, Sources()).write()
    assert new(file, finding()) == []
    load_baseline(file, "check").accepting([], set(Rule), Sources()).write()
    assert new(file, finding()) == [finding()]


def test_a_failed_write_leaves_the_old_file_and_no_litter(file, project, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    before = set(project.iterdir())
    monkeypatch.setattr("shutil.copystat", fill_the_disk)
    with pytest.raises(SettingError, match="No space left"):
        load_baseline(file, "check").write()
    assert file.read_bytes() == VERSION_1.read_bytes()
    assert set(project.iterdir()) == before


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"<<<<<<< HEAD", "not a usable baseline"),
        (b"\xff\xfe\xfd", "not a usable baseline"),
        (b'{"version": 1, "findings": []}', 'lacks "torchstray-baseline"'),
        (b'{"torchstray-baseline": 1, "entries": [7]}', 'entry 1 has no valid "command"'),
        (VERSION_1.read_bytes().replace(b": 2", b': "2"'), 'entry 1 has no valid "count"'),
        (b'{"torchstray-baseline": 2}', "version 2.*Upgrade"),
    ],
)
def test_a_broken_or_newer_file_is_refused_even_for_writing(file, content, complaint):
    file.write_bytes(content)
    with pytest.raises(SettingError, match=complaint):
        load_baseline(file, "check", missing_ok=True)
