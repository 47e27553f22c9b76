import json
from dataclasses import replace

from torchstray.report import html_format, json_format
from torchstray.report.memory import DeviceMemory, Fit, MemoryKind, MemorySample
from torchstray.report.report import Report
from torchstray.report.sources import Sources

GIB = 2**30
BY_KIND = dict.fromkeys(MemoryKind, 0) | {MemoryKind.WEIGHTS: 2 * GIB, MemoryKind.ACTIVATIONS: 4 * GIB}
MEMORY = DeviceMemory(
    device="cuda:0",
    card="Tesla T4",
    capacity=16 * GIB,
    context=GIB,
    peak_allocated=6 * GIB,
    peak_reserved=7 * GIB,
    fit=Fit.FITS,
    by_kind=BY_KIND,
    timeline=(MemorySample(BY_KIND, 7 * GIB),),
)


def test_the_text_has_one_line_about_the_fullest_gpu():
    other = replace(MEMORY, device="cuda:1", peak_reserved=19 * GIB, fit=Fit.OVER)
    assert str(Report(memory=(MEMORY, other))).splitlines()[:-1] == [
        "memory: does not fit. cuda:1 (the fullest of 2) peaks at 20 GiB of the Tesla T4's 16 GiB, "
        "with 6 GiB in tensors."
    ]


def test_a_run_that_ended_early_is_not_said_to_fit():
    report = Report(memory=(MEMORY,))
    assert str(report).startswith("memory: fits. ")
    assert str(replace(report, complete=False)).startswith("memory: fits so far. ")
    assert ">fits so far<" in html_format.render(replace(report, complete=False), Sources())


def test_json_has_each_devices_peaks_and_reads_back():
    report = Report(memory=(MEMORY,))
    data = json.loads(json_format.render(report))
    wanted = {"device": "cuda:0", "capacity": 16 * GIB, "peak_allocated": 6 * GIB, "peak_reserved": 7 * GIB}
    assert data["memory"][0].items() >= wanted.items()
    assert json_format.from_data(data).memory == (replace(MEMORY, timeline=()),)
    assert json_format.from_data(json.loads(json.dumps(json_format.to_data(report)))) == report


def test_the_chart_is_to_scale():
    page = html_format.render(Report(memory=(MEMORY,)), Sources())
    assert 'ts-capacity" style="bottom: 89.3%"' in page
    assert 'ts-peak" style="bottom: 44.6%"' in page
    assert '<path class="ts-weights" d="M0 1000V833h1' in page
