import json
import re
from html.parser import HTMLParser

import pytest

from torchstray import Location, Report, Severity
from torchstray.report import github, html_format, json_format, sarif
from torchstray.report.finding import FixSafety
from torchstray.report.report import Branch
from torchstray.report.sources import Sources


def test_json_has_the_documented_keys(finding, project):
    report = Report((finding(used_at=Location("train.py", 3)),), "Ran.", ("Eager.",))
    assert json.loads(json_format.render(report)) == {
        "version": 1,
        "findings": [
            {
                "rule": "unregistered-tensor",
                "severity": "error",
                "message": "`eye` stayed on cpu",
                "path": "eye",
                "file": str(project / "train.py"),
                "line": 2,
                "cell": None,
                "used_at": {"file": "train.py", "line": 3},
                "raises": None,
                "detail": "",
                "help": "",
                "fix": None,
            }
        ],
        "summary": "Ran.",
        "caveats": ["Eager."],
        "complete": True,
        "not_run": [],
        "memory": [],
    }


def test_json_comes_back_equal(finding):
    full = finding(
        cell=2, used_at=Location("a", 1, 3), raises="r", detail="d", help="é\n", fix=FixSafety.UNSAFE
    )
    report = Report((full, finding(file=None, line=None, path=None)), "Ran.", ("Eager.",))
    back = json_format.from_data(json.loads(json_format.render(report)))
    assert back == report
    assert back.errors == report.findings


@pytest.mark.parametrize("data", [[], {}, {"version": 2, "findings": []}, {"version": 1, "findings": [{}]}])
def test_json_that_is_not_ours(data):
    with pytest.raises(ValueError, match="report"):
        json_format.from_data(data)


def sarif_run(*findings):
    log = json.loads(sarif.render(Report(findings, "Ran."), Sources(), "1.2.3"))
    assert log["version"] == "2.1.0"
    return log["runs"][0]


def test_sarif_result(finding):
    run = sarif_run(finding(file="my net.py", used_at=Location("/lib/f.py", 9), help="y = {1: heads[0](x)}"))
    (result,) = run["results"]
    assert (
        run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result["ruleId"] == "unregistered-tensor"
    )
    assert result["level"] == "error"
    assert result["message"]["text"].endswith(r"y = {{1: heads\[0\](x)}}")
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20net.py", "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": 2},
    }
    assert result["relatedLocations"][0]["physicalLocation"]["artifactLocation"] == {
        "uri": "file:///lib/f.py"
    }


def test_sarif_for_a_notebook_and_for_no_place(finding):
    in_cell, nowhere = sarif_run(finding(file="tour.ipynb", cell=2), finding(file=None, path=None))["results"]
    assert in_cell["message"]["text"].startswith("Cell 2, line 2: ")
    assert in_cell["locations"][0]["properties"] == {"cell": 2, "line": 2}
    assert "locations" not in nowhere


def annotations(*findings, summary=""):
    return github.render(Report(findings, summary), Sources()).splitlines()


def test_github_annotations(finding):
    title = "title=torchstray (unregistered-tensor)"
    assert annotations(finding(help="a\nb"), finding(severity=Severity.NOTE, file="tour.ipynb", cell=2)) == [
        f"::error {title},file=train.py,line=2::train.py:2: `eye` stayed on cpu%0Ahelp:%0Aa%0Ab",
        f"::notice {title},file=tour.ipynb::tour.ipynb:cell 2:2: `eye` stayed on cpu",
        "::notice title=torchstray::1 error, 1 note.",
    ]


def test_github_user_text_starts_no_command(finding):
    nasty = "100%0A\r\n::error::x"
    first, _ = annotations(finding(file="a,line=9::\nb.py", message=nasty, detail=nasty), summary=nasty)
    assert "file=a%2Cline=9%3A%3A%0Ab.py,line=2::" in first
    assert "100%250A" in first


def test_github_paths_start_at_the_checkout(finding, project, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.parent))
    assert f"file={project.name}/train.py," in annotations(finding())[0]


class Document(HTMLParser):
    """Fails on tags that do not nest."""

    def __init__(self, html):
        super().__init__()
        self.open, self.tags, self.attributes, self.text = [], set(), set(), ""
        self.feed(html)
        assert not self.open

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= dict(attrs).keys()
        if tag != "meta":
            self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.text += data


def test_html_keeps_user_text_as_text(finding, project):
    nasty = '`</pre></style><img src=x onerror="f()">`'
    (project / "train.py").write_text(f"\n{nasty}\n")
    stray = finding(message=nasty, detail=nasty, help=nasty, raises=nasty, used_at=Location(nasty, 1))
    tree = Branch("", nasty, (), (Branch(nasty, nasty, (stray,)),))
    document = Document(Report((stray, finding(file=nasty)), nasty, (nasty,), tree)._repr_html_())
    assert document.attributes == {"class", "open"}
    assert document.text.count(nasty.strip("`")) == 12


def test_the_page_is_whole_and_needs_nothing_else(finding):
    stray = finding(file="tour.ipynb", cell=2)
    healthy = Branch("mlp", "MLP", (), (Branch("größe", "Linear"),))
    report = Report((stray,), tree=Branch("", "Net", (), (healthy, Branch("eye", "Tensor", (stray,)))))
    page = html_format.render(report, Sources())
    document = Document(page)
    assert page.startswith("<!DOCTYPE html>")
    assert not document.tags & {"script", "link", "img"}
    assert (page.count("<details open>"), page.count("<details>")) == (1, 1)
    for shown in ("größe", "tour.ipynb:cell 2:2", "mask = torch.ones(3)"):
        assert shown in document.text


def test_styles_reach_nothing_outside_the_report():
    styles = re.sub(r"/\*.*?\*/", "", re.search("<style>(.*)</style>", Report()._repr_html_(), re.S)[1])
    selectors = [each.strip() for group in re.findall(r"([^{}]+)\{", styles) for each in group.split(",")]
    assert len(selectors) > 20
    assert all(each.startswith(".torchstray") for each in selectors)
