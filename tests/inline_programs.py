"""Programs are written inline. A comment such as `# error: stale-cache table` marks a line to be blamed."""

import re
import sys
import textwrap

import pytest

from torchstray.running import Program, RunOptions, run_program

PRELUDE = """\
import copy, dataclasses, functools, torch
import torch.nn.functional as F
from torch import nn

def train(loss, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

def ones(*shape):
    return torch.ones(*shape or (2, 4), device="cuda")
"""
MARK = re.compile(r"# (error|warning): ([\w-]+)(?: (\S+))?$")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)  # A process group leaves one of its own.

    def run(source, *args, **options):
        script = tmp_path / "train.py"
        script.write_text(PRELUDE + textwrap.dedent(source))
        return run_program(Program(str(script), args), RunOptions(**options))

    return run


@pytest.fixture
def as_marked(run):
    """Run a program, check that its errors and warnings are exactly the marked ones, and give them."""

    def as_marked(source, status=0, **options):
        lines = enumerate((PRELUDE + textwrap.dedent(source)).splitlines(), 1)
        marked = [(number, *mark.groups()) for number, line in lines if (mark := MARK.search(line))]
        outcome = run(source, **options)
        findings = sorted(outcome.report.at_least("warning"), key=lambda finding: finding.line or 0)
        assert [(f.line, f.severity, f.rule, f.path) for f in findings] == marked, str(outcome.report)
        assert outcome.status == status
        return findings

    return as_marked


def pasted(source, finding):
    """The source, with the finding's help put where its comment says. Without one it replaces the line."""
    lines, first_line = source.splitlines(), PRELUDE.count("\n") + 1
    imports, last = re.fullmatch(r"((?:import \w+\n)*)(.*)", finding.help, re.DOTALL).groups()
    code, where = re.sub(r"  # .*", "", last), last.partition("\n")[0].partition("  # ")[2]
    elsewhere = re.search(r" at \S+:(\d+)", where)
    index = (int(elsewhere[1]) if elsewhere else finding.line) - first_line
    indent = re.match(" *", lines[index])[0] + "    " * where.startswith("first in the loop")
    if where.startswith(("after", "before", "first in", "once it is filled")):
        lines.insert(index + (not where.startswith("before")), textwrap.indent(code, indent))
    elif where.startswith("where it is used"):
        index = finding.used_at.line - first_line
        lines[index] = lines[index].replace(finding.path, code)
    elif finding.rule == "default-device-tensor" and code.startswith("torch."):
        lines[index] = re.sub(rf"{code.partition('(')[0]}\((\(.*?\)|.)*?\)", code, lines[index], count=1)
    else:
        lines[index] = textwrap.indent(code, indent)
    return imports + "\n".join(lines)
