"""A dry run has no values to compare, so an edit's own safety is all that keeps a write from being lost."""

import pytest

from torchstray.fixing.code import Code
from torchstray.fixing.edits.at_origin import move_value
from torchstray.fixing.edits.fault import Fault
from torchstray.fixing.facts import Fact, Observation, ValueKind, position_in
from torchstray.lint.safety.verdict import Safe
from torchstray.report.finding import Finding, Severity
from torchstray.rules import Rule

ON_THE_CPU = Fact(ValueKind.TENSOR, frozenset({"cpu"}))
THE_DEVICE = Fact(ValueKind.DEVICE, frozenset({"cuda:0"}))


@pytest.mark.parametrize(
    ("value", "use", "is_safe"),
    [
        ("totals.get(name)", "total.add_(loss)", False),
        ("totals.get(name)", "print(total + loss)", True),
        ("torch.from_numpy(array)", "total.add_(loss)", False),
        ("torch.stack(parts)", "total.add_(loss)", True),
    ],
)
def test_a_move_is_unsafe_if_what_may_be_shared_is_written_to(tmp_path, value, use, is_safe):
    script = tmp_path.resolve() / "train.py"
    script.write_text(f"device = choose()\ntotal = {value}\n{use}\n")
    message = "`total` is on cpu, but meets tensors on cuda:0"
    finding = Finding(
        rule=Rule.DEVICE_MISMATCH, severity=Severity.ERROR, message=message, file=str(script), line=2
    )
    fault = Fault(finding, Code([script.parent], [str(script)]))
    node = fault.blamed.node
    seen = Observation({position_in(node, node.value): {ON_THE_CPU}}, {"device": {THE_DEVICE}})
    fault.code.observations[fault.blamed.location] = seen
    (candidate,) = move_value(fault, fault.blamed)
    assert isinstance(candidate.safety, Safe) == is_safe
