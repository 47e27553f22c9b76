"""Writes the simulator's rules, and the verdicts to test it on: `python -m conformance.refusals.derive`."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from conformance.refusals import verdicts
from conformance.refusals.files import (
    CAPABILITIES,
    PROBE_OUTCOMES,
    RULES,
    USUAL,
    read_survey,
    survey_file,
    write_by_line,
)
from conformance.refusals.rules import Call, Rule, rules_from
from torchstray.devices.events import Cause
from torchstray.devices.refusals.facts import family_named

_NO_KERNEL = "NotImplementedError: Could not run '{operator}' with arguments from the 'CUDA' backend."
_FULL_PRECISION = {"float32", "float64", "complex64", "complex128"}


def main() -> None:
    recorded_on = json.loads(survey_file(USUAL, "opinfo").read_text())["recorded_on"]
    surveys = {capability: read_survey(capability, "opinfo") for capability in CAPABILITIES}
    probes = {capability: read_survey(capability, "probes") for capability in CAPABILITIES}
    verdicts.save(recorded_on, surveys)
    _save_probes(recorded_on, probes)

    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    functions = {"_sparse_mm"}  # What `torch.sparse.mm` is to a function mode.
    for capability, differences in surveys.items():
        calls = _calls_by_family(surveys[USUAL] | {job: each for job, each in differences.items() if each})
        rules = [(family, rule) for family, group in calls.items() for rule in rules_from(group)]
        for family, rule in (*rules, *_missing_kernels(), *_least_squares(probes[USUAL])):
            found[family][json.dumps({name: value for name, value in rule.items() if value})].append(
                capability
            )
            if _concerns_full_precision(rule):
                functions |= {family.rpartition("::")[2], *_callers(calls.get(family, []))}
    operators = {family: [_stored(*each) for each in found[family].items()] for family in sorted(found)}
    write_by_line(RULES, {"recorded_on": recorded_on, "operators": operators, "functions": sorted(functions)})


def _calls_by_family(surveys: dict[str, Any]) -> dict[str, list[Call]]:
    """Of the families that fail somewhere, each distinct call once."""
    calls: dict[str, dict[str, Call]] = defaultdict(dict)
    for job, survey in surveys.items():
        for entry in survey["operators"] if survey else ():
            call = Call(job.split()[0], *entry)
            calls[call.family][repr(call if call.error else entry)] = call
    return {
        family: [*group.values()] for family, group in calls.items() if any(c.error for c in group.values())
    }


def _missing_kernels() -> Iterator[tuple[str, Rule]]:
    overloads = defaultdict(dict)
    for name, is_missing in read_survey(USUAL, "kernels").items():
        overloads[family_named(name)][name.partition(".")[2]] = is_missing
    rule = {"error": _NO_KERNEL, "cause": Cause.NO_KERNEL, "is_direct": True}
    for family, lacks in overloads.items():
        if all(lacks.values()):
            yield family, rule
        else:
            yield from ((family, rule | {"when": {"overload": name}}) for name in lacks if lacks[name])


def _least_squares(probes: dict[str, str]) -> Iterator[tuple[str, Rule]]:
    """Its own samples crash the null driver, so the error is a probe's. It names the only driver allowed."""
    for driver in ("gelsy", "gelsd", "gelss"):
        yield (
            "linalg_lstsq",
            {"error": probes["lstsq by gelsd"], "cause": Cause.ARGUMENT, "when": {"driver": driver}},
        )


def _concerns_full_precision(rule: Rule) -> bool:
    dtypes = rule.get("dtypes", _FULL_PRECISION)
    return not rule.get("is_deterministic") and any(set(each.split()) <= _FULL_PRECISION for each in dtypes)


def _callers(calls: list[Call]) -> set[str]:
    return {call.operation.rpartition(".")[2] for call in calls if "Could not run" in (call.error or "")}


def _stored(rule: str, capabilities: list[str]) -> Rule:
    return json.loads(rule) | (
        {} if set(capabilities) == set(CAPABILITIES) else {"capabilities": capabilities}
    )


def _save_probes(recorded_on: str, probes: dict[str, dict[str, str | None]]) -> None:
    """Each probe's outcome on the usual capability, and on those where it differs."""
    probes = {
        capability: {name: each for name, each in found.items() if each and not verdicts.is_artefact(each)}
        for capability, found in probes.items()
    }
    outcomes = {
        name: {USUAL: usual}
        | {each: found[name] for each, found in probes.items() if found.get(name) not in (None, usual)}
        for name, usual in probes[USUAL].items()
    }
    write_by_line(PROBE_OUTCOMES, {"recorded_on": recorded_on, "probes": outcomes})


if __name__ == "__main__":
    main()
