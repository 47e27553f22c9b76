import json
from dataclasses import replace

import pytest

from torchstray.report import github, html_format, json_format, quantities, text
from torchstray.report.finding import Location
from torchstray.report.profile import Change, Cost, Counts, Profile, ProfiledLine, Verdict
from torchstray.report.report import Report
from torchstray.report.sources import Sources

STEP = Cost(
    Counts(to_device=1, bytes=4096, syncs=0.5, ops=20, flops=1_500_000),
    dict(zip(Verdict, (160e-6, 40e-6, 15e-6, 0, 0), strict=True)),
)


@pytest.fixture
def profile(project):
    line = Location(str(project / "train.py"), 3)
    return Profile(
        card="Tesla T4",
        steps=5,
        unit="step",
        steady_steps=4,
        verdict=Verdict.LAUNCH,
        seconds=215e-6,
        step=STEP,
        before=Counts(to_device=3, bytes=8192),
        after=Counts(),
        lines=(ProfiledLine(line, Counts(7, 0, 24576, 2, 80, 6_000_000), STEP),),
        changes=(Change("Keep `eye` on the device.", 0.2, line),),
        assumptions="Assumed: 8 us a launch.",
    )


def test_the_table(profile):
    lines = str(Report(profile=profile)).splitlines()
    assert lines[0] == "profile: launch-bound on Tesla T4 (estimated 220 us per step)"
    start = lines.index("  Counts per step, averaged over the 4 after the first:")
    assert lines[start + 1 : start + 5] == [
        "    line             uploads  downloads  bytes  waits  ops  FLOPs",
        "    train.py:3             1          -  4 KiB    0.5   20  1.5 M  x @ self.eye",
        "    one step               1          -  4 KiB    0.5   20  1.5 M",
        "    set-up + step 1        3          -  8 KiB      -    -      -",
    ]
    assert "    20%  train.py:3: Keep `eye` on the device." in lines
    assert any("estimates, not measurements. Assumed: 8 us a launch." in line for line in lines)


def test_a_narrow_terminal_gets_the_costliest_lines_and_no_overflow(profile):
    cheap = Cost(Counts(ops=1), dict.fromkeys(Verdict, 1e-9))
    others = (ProfiledLine(Location("other.py", number), cheap.counts, cheap) for number in range(1, 21))
    report = Report(profile=replace(profile, lines=(*others, *profile.lines)))
    lines = ["".join(part for part, _ in line) for line in text.layout(report, Sources(), 80)]
    assert max(map(len, lines)) <= 80
    assert "    and 9 cheaper lines" in lines
    assert any(line.startswith("    train.py:3 ") for line in lines)


def test_json_has_each_lines_totals(profile, project):
    counts = {"to_device": 7, "to_host": 0, "bytes": 24576, "syncs": 2, "ops": 80, "flops": 6_000_000}
    assert json.loads(json_format.render(Report(profile=profile)))["profile"] == {
        "steps": 5,
        "verdict": "launch-bound",
        "lines": [{"file": str(project / "train.py"), "line": 3, **counts}],
    }
    assert "profile" not in json_format.to_data(Report())


def test_the_chart_is_to_scale_and_the_users_text_stays_text(profile, project):
    (project / "train.py").write_text("\n\n<script>alert(1)</script>\n")
    page = html_format.render(Report(profile=replace(profile, unit="call of <script>")), Sources())
    assert 'ts-launch-bound" style="width: 100.00%"' in page
    assert 'ts-transfer-bound" style="width: 25.00%"' in page
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page


def test_github_gets_the_verdict(profile):
    assert "Profile: launch-bound on Tesla T4" in github.render(Report(profile=profile), Sources())


def test_quantities():
    assert [quantities.size(count) for count in (0, 1000, 1536, 3 * 1024**3)] == [
        "0 B",
        "1,000 B",
        "1.5 KiB",
        "3 GiB",
    ]
    assert [quantities.duration(time) for time in (0.000999, 1.234e-5, 61.0)] == ["1 ms", "12 us", "61 s"]
    assert [quantities.number(value) for value in (12345, 2 / 3, 123.4)] == ["12,345", "0.667", "123"]
