"""A comment such as `# ops=2 flops=2*8*4*4` gives a line's totals, worked out by hand."""

import re
from dataclasses import asdict
from pathlib import Path

import pytest

from tests.inline_programs import as_marked, run  # noqa: F401

COUNT = re.compile(r"\b(to_device|to_host|bytes|syncs|ops|flops)=([\d*+()]+)")


@pytest.fixture
def profiled(run):  # noqa: F811
    def profiled(source, **options):
        outcome = run(source, profile=True, **options)
        assert outcome.status == 0, str(outcome.report)
        return outcome.report

    return profiled


@pytest.fixture
def as_counted(profiled, tmp_path):
    """Run a program, check that its counts are exactly those in its comments, and give the profile."""

    def as_counted(source, **options):
        profile = profiled(source, **options).profile
        text = Path(tmp_path / "train.py").read_text().splitlines()
        expected = {
            (number, line.partition("#")[0].strip()): {name: eval(value) for name, value in counts}
            for number, line in enumerate(text, 1)
            if (counts := COUNT.findall(line.partition("#")[2]))
        }
        found = {
            (line.location.line, text[line.location.line - 1].partition("#")[0].strip()): {
                name: value for name, value in asdict(line.total).items() if value
            }
            for line in profile.lines
        }
        assert found == expected
        return profile

    return as_counted
