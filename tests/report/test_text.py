import io
import re

import pytest

from torchstray import Location, Report, Severity, StrayError
from torchstray.report import terminal, text
from torchstray.report.finding import FixSafety
from torchstray.report.report import Branch
from torchstray.report.sources import Sources


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def on_terminal(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "50")

    def show(report):
        stream = Terminal()
        terminal.show(report, Sources(), stream)
        return stream.getvalue()

    return show


def test_whole_report(finding, project):
    error = finding(
        used_at=Location(str(project / "train.py"), 3),
        raises="Expected all tensors",
        detail="It is a constant.",
        help="self.eye = nn.Buffer(torch.eye(3))",
        fix=FixSafety.SAFE,
    )
    warning = finding(severity=Severity.WARNING, file="tour.ipynb", cell=2, help="if a:\n    b\n\nc")
    assert str(Report((error, warning), "Ran 5 steps.", ("torch.compile ran eagerly.",))).splitlines() == [
        "error[unregistered-tensor]: `eye` stayed on cpu",
        "  --> train.py:2",
        "    2 |     self.eye = torch.eye(3)",
        '  used at train.py:3, where the device raises "Expected all tensors"',
        "  It is a constant.",
        "  help: self.eye = nn.Buffer(torch.eye(3))",
        "  fix: safe; `--fix` applies it",
        "",
        "warning[unregistered-tensor]: `eye` stayed on cpu",
        "  --> tour.ipynb:cell 2:2",
        "    2 | mask = torch.ones(3)",
        "  help:",
        "    if a:",
        "        b",
        "",
        "    c",
        "",
        "caveat: torch.compile ran eagerly.",
        "1 error, 1 warning. Ran 5 steps.",
        "1 fixable with `--fix`.",
    ]


def test_a_clean_report_is_one_line():
    assert str(Report(summary="Ran.", tree=Branch("", "Net"))) == "No findings. Ran."


def test_what_is_unknown_is_left_out(finding):
    headline = "error[unregistered-tensor]: `eye` stayed on cpu"
    assert text.describe(finding(file=None, line=None)) == headline
    assert text.describe(finding(file="gone.py")) == f"{headline}\n  --> gone.py:2"


def test_the_hint_counts_each_kind_of_fix(finding):
    safe, unsafe = finding(fix=FixSafety.SAFE), finding(fix=FixSafety.UNSAFE)
    assert str(Report((unsafe,))).endswith("1 fixable with `--fix --unsafe-fixes`.")
    assert "2 fixable with `--fix`, and 1 more" in str(Report((safe, safe, unsafe)))


def test_a_terminal_gets_colour_and_wrapped_prose_but_whole_code(finding, on_terminal):
    code = f"self.eye = f({'argument, ' * 20})"
    shown = on_terminal(Report((finding(message="word " * 30, detail="word " * 30, help=code),)))
    lines = re.sub(r"\x1b\[[\d;]*m", "", shown).splitlines()
    assert "\x1b[1;31merror" in shown
    assert [line for line in lines if len(line) > 50] == [f"  help: {code}"]
    assert "".join(lines).count("word") == 60


def test_no_color_gives_the_plain_text(finding, on_terminal, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    report = Report((finding(),))
    assert on_terminal(report) == f"{report}\n"


def test_user_text_cannot_steer_the_terminal(finding, on_terminal, project):
    nasty = "[link=x]:smile:\x1b]0;title\x07\x9b\r\u202e"
    (project / "train.py").write_text(f"\n{nasty}\n")
    stray = finding(message=nasty, detail=nasty, help=nasty, raises=nasty, used_at=Location(nasty, 1))
    report = Report((stray,), nasty, (nasty,), Branch(nasty, nasty, (stray,)))
    for shown in (str(report), on_terminal(report)):
        assert "[link=x]:smile:\\x1b]0;title\\x07" in shown
        assert not re.search("\x1b]|[\x07\x9b\r\u202e]", shown)


def test_a_stream_that_only_takes_ascii(finding):
    stray = finding(message="größe")
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    terminal.show(
        Report((stray,), tree=Branch("", "Net", (), (Branch("a", "T", (stray,)),))), Sources(), stream
    )
    assert rb"gr\xf6\xdfe" in stream.buffer.getvalue()
    assert b"`-- a: T" in stream.buffer.getvalue()


def test_raise_for_errors(finding):
    report = Report((finding(severity=Severity.WARNING),))
    report.raise_for_errors()
    with pytest.raises(StrayError, match=r"warning\[unregistered-tensor\]"):
        report.raise_for_errors(fail_on="warning")
    with pytest.raises(ValueError, match=r"fail_on 'warn'.*'error', 'warning', 'note'"):
        Report().raise_for_errors(fail_on="warn")


def test_a_name_cannot_start_a_line(finding):
    name = "a\n::error::name"
    stray = finding(
        message=f"`{name}`", detail=f"It is `{name}`. {'word ::error::' * 30}", help=f"{name}\n##[x]"
    )
    lines = str(Report((stray,))).splitlines()
    assert not [line for line in lines if line.lstrip().startswith(("::", "##["))]
    assert lines[3].startswith("  It is `a\\n::error::name`.")
