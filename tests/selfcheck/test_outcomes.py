import pytest

from torchstray.selfcheck.outcomes import CRASHED, OUT_OF_TIME, Grade, ProbeResult, Suite, ok


@pytest.mark.parametrize(
    ("allocated", "reserved", "grade"),
    [(102, 95, Grade.SAME), (104, 100, Grade.OTHER_RESULT), (100, 93, Grade.OTHER_RESULT)],
)
def test_peaks_agree_within_the_error_of_the_model(allocated, reserved, grade):
    real, simulated = (ok({"allocated": a, "reserved": r}) for a, r in ((100, 100), (allocated, reserved)))
    assert ProbeResult(Suite.MEMORY, "gpt", real, simulated).grade is grade


@pytest.mark.parametrize(
    ("real", "simulated", "grade"),
    [
        ("ok cuda:0", "ok cpu", Grade.OTHER_RESULT),
        (CRASHED, CRASHED, Grade.NOT_COMPARED),
        ("ok", OUT_OF_TIME, Grade.NOT_COMPARED),
        ("ok", CRASHED, Grade.FALSE_ALARM),
        ("RuntimeError: two devices", CRASHED, Grade.MISSED),
    ],
)
def test_only_what_both_sides_ran_can_agree(real, simulated, grade):
    assert ProbeResult(Suite.MIXES, "x + y", real, simulated).grade is grade
