import pytest


@pytest.fixture
def verdicts():
    """A report's findings, as a set of "severity rule path"."""
    return lambda report: {f"{f.severity} {f.rule} {f.path}" for f in report.findings}
