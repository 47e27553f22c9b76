"""Every format says what a dry run reached, cut and would write."""

import pytest

from torchstray.report import github, html_format, json_format, sarif, text
from torchstray.report.dry_run import CutLoop, DryRun, FileChange
from torchstray.report.finding import Location
from torchstray.report.report import Report
from torchstray.report.sources import Sources

FORMATS = {
    "text": text.render,
    "github": github.render,
    "html": html_format.render,
    "sarif": lambda report, sources: sarif.render(report, sources, "1"),
}


def report_with(*paths):
    loop = CutLoop(Location("train.py", 7), "for epoch in range(90)", 3, 90)
    files = tuple(FileChange(path, "created") for path in paths)
    reached = {"trained": True, "evaluated": False, "saved": True, "resumed_from": None}
    return Report(dry_run=DryRun(**reached, loops=(loop,), branches=(), files=files))


@pytest.mark.parametrize("name", FORMATS)
def test_the_summary_is_shown(name):
    shown = FORMATS[name](report_with("best.pt"), Sources())
    for part in ("Training, saving. Not seen: evaluation", "for epoch in range(90): 3 of 90", "best.pt"):
        assert part in shown


def test_a_file_name_stays_text():
    report = report_with("<script>\n::error::\x1b.pt")
    assert "<script>" not in html_format.render(report, Sources())
    for name in ("text", "github"):
        shown = FORMATS[name](report, Sources())
        assert "\x1b" not in shown
        assert "\n::error" not in shown


def test_many_files_take_a_few_lines_and_json_has_them_all():
    report = report_with(*(f"{number}.png" for number in range(500)))
    assert "and 495 more" in text.render(report)
    assert len(json_format.to_data(report)["dry_run"]["files"]) == 500
