"""Safe fixes keep what a working program prints, on programs that are written to be broken by them."""

import re
import runpy
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

HERE = Path(__file__).parent
harness = SimpleNamespace(**runpy.run_path(str(HERE / "fix_harness.py")))


def working_programs():
    """`### name` starts a program, and `--- name.py` one of its files."""
    for section in (HERE / "working_programs.txt").read_text().split("### ")[1:]:
        name, _, body = section.partition("\n")
        parts = re.split(r"^--- (\S+)\n", body, flags=re.MULTILINE)
        yield pytest.param(dict(zip(parts[1::2], parts[2::2], strict=True)) or {"main.py": body}, id=name)


@pytest.mark.parametrize("files", list(working_programs()))
def test_working_program_prints_the_same(files, tmp_path):
    assert harness.try_program(files, tmp_path) in ("kept", "unfixed")


def test_a_sample_of_what_make_fuzz_tries():
    outcomes = Counter(map(harness.try_seed, range(100)))
    assert outcomes["harmed"] == 0
    assert outcomes["kept"] > 20


def test_the_harness_notices_fixes_that_are_not_proved():
    assert any(harness.try_seed(seed, unsafe=True) == "harmed" for seed in range(100))
