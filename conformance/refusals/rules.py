"""Turns the operator calls of a survey into rules that hold for the refused calls and for no others."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from conformance.refusals.verdicts import is_refusal
from torchstray.devices.events import Cause
from torchstray.devices.refusals.facts import Facts
from torchstray.devices.refusals.table import SCALAR_TYPES

Rule = dict[str, Any]
"""The fields of an `OperatorRule`."""

_LACKS_DTYPE = re.compile(r"not implemented for '|Tensor is not supported")
_CAUSES = {
    Cause.NONDETERMINISTIC: re.compile(r"a deterministic implementation"),
    Cause.NO_KERNEL: re.compile(r"Could not run"),
    Cause.DTYPE: _LACKS_DTYPE,
    Cause.MIXED_DTYPES: re.compile(r"expected scalar type|to have the same dtype|dtypes must be the same"),
}


@dataclass(frozen=True)
class Call:
    operation: str
    """Of OpInfo."""
    where: str
    cpu_runs: bool
    family: str
    facts: Facts
    error: str | None
    node: str | None


def rules_from(calls: list[Call]) -> Iterator[Rule]:
    """For the calls of one family of operators."""
    on_cuda = [call for call in calls if call.where != "cpu"]
    refused = defaultdict(list)
    for call in on_cuda:
        if call.error and is_refusal(call.error, call.cpu_runs):
            refused[_template(call), call.where == "deterministic"].append(call)
    for (error, is_deterministic), group in sorted(refused.items()):
        accepted = [
            c for c in on_cuda if not c.error and (c.where == "deterministic" or not is_deterministic)
        ]
        cause = next((cause for cause, pattern in _CAUSES.items() if pattern.search(error)), Cause.ARGUMENT)
        if cause is Cause.NO_KERNEL and all(call.operation.endswith(call.family) for call in group):
            continue  # The dispatcher's list has it.
        fields = {"error": error, "cause": cause, "is_deterministic": is_deterministic}
        rules = [fields | rule for rule in _covering(group, accepted)]
        # With int32 targets, `ctc_loss` may go to cuDNN, which is deterministic.
        if (is_deterministic and "ctc_loss" not in error) or "compute capability" in error:
            rules = [
                rule if _meets(rule | {"dtypes": []}, accepted) else rule | {"dtypes": []} for rule in rules
            ]
        yield from rules
        # Most kernels make these checks first. Integer products and cuSOLVER first pass over empty operands.
        early = (rule for rule in rules if is_deterministic or "float16" in rule["dtypes"])
        if_empty = [
            rule | {"when": rule["when"] | {"is_empty": True}} for rule in early if "cusolver" not in error
        ]
        yield from (rule for rule in if_empty if rule not in rules and not _meets(rule, accepted))
    lacking = [call for call in calls if call.where == "cpu" and _LACKS_DTYPE.search(call.error or "")]
    yield from _covering(lacking, [call for call in on_cuda if _LACKS_DTYPE.search(call.error or "")])


def _meets(rule: Rule, calls: list[Call]) -> bool:
    when, dtypes = {"is_empty": False, **rule["when"]}, rule["dtypes"]
    return any(_holds(when, call.facts) and (not dtypes or call.facts["dtypes"] in dtypes) for call in calls)


def _template(call: Call) -> str:
    error = re.sub(r"'\w+::[\w.]+'", "'{operator}'", str(call.error)).partition(" This could be because")[0]
    first = SCALAR_TYPES.get(str(call.facts["dtypes"]).partition(" ")[0])
    return error.replace(f"not implemented for '{first}'", "not implemented for '{dtype}'")


def _covering(wanted: list[Call], others: list[Call]) -> Iterator[Rule]:
    """A call that cannot be told from one of `others` gets no rule: a false alarm is worse than a miss."""
    other_facts = [call.facts for call in others]
    pending = [call for call in wanted if call.facts not in other_facts]
    while pending:
        pending_facts = [call.facts for call in pending]
        when = _conditions(pending_facts[0], pending_facts, other_facts)
        for name in [name for name in when if name not in ("is_empty", "overload")]:
            fewer = {key: value for key, value in when.items() if key != name}
            when = when if _rivals(fewer, pending_facts, other_facts) else fewer
        # An accepted mode may have an empty operand of its own, and must not be told apart by that alone.
        mode = pending_facts[0].get("mode")
        if any(each.get("mode") != mode for each in other_facts):
            when["mode"] = mode
        covered = [call for call in pending if _holds(when, call.facts)]
        pending = [call for call in pending if call not in covered]
        yield {
            "dtypes": sorted({call.facts["dtypes"] for call in covered}),
            "when": {name: value for name, value in when.items() if (name, value) != ("is_empty", False)},
            "nodes": sorted({call.node for call in covered if call.node}),
        }


def _conditions(facts: Facts, wanted: list[Facts], others: list[Facts]) -> Facts:
    """Facts of one call, added one by one until they hold for none of `others` with a dtype in `wanted`."""
    when = {"is_empty": facts["is_empty"]}
    while True:
        wanted = [each for each in wanted if _holds(when, each)]
        others = _rivals(when, wanted, others)
        useful = [name for name in facts if any(each.get(name) != facts[name] for each in others)]
        if not useful:
            return when

        def share_wanted(name: str, wanted: list[Facts] = wanted, others: list[Facts] = others) -> Any:
            kept, wrong = (sum(each.get(name) == facts[name] for each in group) for group in (wanted, others))
            # The number of dimensions, or one dtype, often separates a few samples by chance.
            return kept == len(wanted), name not in ("dimensions", "dtypes"), kept / (kept + wrong), kept

        best = max(useful, key=share_wanted)
        when[best] = facts[best]


def _rivals(when: Facts, wanted: list[Facts], others: list[Facts]) -> list[Facts]:
    """Those of `others` that a rule with these conditions would hold for."""
    dtypes = {each["dtypes"] for each in wanted if _holds(when, each)}
    return [each for each in others if each["dtypes"] in dtypes and _holds(when, each)]


def _holds(when: Facts, facts: Facts) -> bool:
    return all(facts.get(name) == value for name, value in when.items())
