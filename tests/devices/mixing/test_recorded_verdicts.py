"""The quick part of `make conformance`: the everyday mixes, against what the real backends did."""

from collections import Counter

import pytest

from conformance.mixes.compare import Grade, accepted_list, compare
from torchstray.selfcheck.outcomes import is_ok


@pytest.mark.parametrize(("kind", "least_refused"), [("cuda", 0.99), ("xla", 0.96)])
def test_everyday_mixes_agree_with_the_real_backend(kind, least_refused):
    comparisons = compare(kind, "everyday")
    assert [each for each in comparisons if each.grade in (Grade.FALSE_ALARM, Grade.OTHER_VALUES)] == []
    counts = Counter(each.grade for each in comparisons)
    refused = counts[Grade.SAME_ERROR] + counts[Grade.OTHER_ERROR]
    assert refused / (refused + counts[Grade.MISSED]) >= least_refused
    assert counts[Grade.SAME_ERROR] / refused >= 0.88
    assert counts[Grade.OTHER_DEVICE] <= 0.01 * counts[Grade.SAME_RESULT]


def test_nothing_on_the_accepted_list_is_refused():
    outcomes = accepted_list()
    assert outcomes
    assert {mix: outcome for mix, outcome in outcomes.items() if not is_ok(outcome)} == {}
