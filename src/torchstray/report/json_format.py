"""A report as JSON, and back. Its pictures are left out, and a profile is not read back."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from torchstray.report.dry_run import DryRun
from torchstray.report.finding import Finding, FixSafety, Location, Severity
from torchstray.report.memory import DeviceMemory, Fit, MemoryKind
from torchstray.report.profile import Profile
from torchstray.report.report import Block, Report
from torchstray.rules import Rule

VERSION = 1


def render(report: Report) -> str:
    return json.dumps(to_data(report), indent=2) + "\n"


def to_data(report: Report) -> dict[str, Any]:
    """`report` as plain dicts, lists, strings and numbers."""
    return {
        "version": VERSION,
        "findings": [_finding_to_data(finding) for finding in report.findings],
        "summary": report.summary,
        "caveats": list(report.caveats),
        "complete": report.complete,
        "not_run": [_location_to_data(each.start) | {"end_line": each.end_line} for each in report.not_run],
        "memory": [_memory_to_data(memory) for memory in report.memory],
        **({"dry_run": _dry_run_to_data(report.dry_run)} if report.dry_run else {}),
        **({"profile": _profile_to_data(report.profile)} if report.profile else {}),
    }


def from_data(data: Mapping[str, Any]) -> Report:
    """The inverse of `to_data`. Raises `ValueError` for anything that it did not make."""
    try:
        if data["version"] != VERSION:
            raise ValueError(f"The report has version {data['version']!r}, and only {VERSION} can be read.")
        findings = tuple(map(_finding_from_data, data["findings"]))
        return Report(
            findings,
            data.get("summary", ""),
            tuple(data.get("caveats", ())),
            complete=data.get("complete", True),
            not_run=tuple(
                Block(_location_from_data(each), each["end_line"]) for each in data.get("not_run", ())
            ),
            memory=tuple(map(_memory_from_data, data.get("memory", ()))),
        )
    except (KeyError, TypeError) as error:
        raise ValueError(f"This is not a torchstray report ({error!r}).") from error


def _finding_to_data(finding: Finding) -> dict[str, Any]:
    data = asdict(finding)
    data |= {key: str(data[key]) for key in ("rule", "severity", "fix") if data[key]}
    if finding.used_at:
        data["used_at"] = _location_to_data(finding.used_at)
    return data


def _location_to_data(location: Location) -> dict[str, Any]:
    return {name: value for name, value in asdict(location).items() if value is not None}


def _location_from_data(data: Mapping[str, Any]) -> Location:
    return Location(data["file"], data["line"], data.get("cell"))


def _dry_run_to_data(dry_run: DryRun) -> dict[str, Any]:
    return asdict(dry_run) | {
        "loops": [
            _location_to_data(each.location) | {"code": each.title, "ran": each.ran, "total": each.total}
            for each in dry_run.loops
        ],
        "branches": [_location_to_data(each.location) | {"code": each.title} for each in dry_run.branches],
    }


def _profile_to_data(profile: Profile) -> dict[str, Any]:
    lines = [_location_to_data(line.location) | asdict(line.total) for line in profile.lines]
    data = {"steps": profile.steps, "verdict": profile.verdict and str(profile.verdict), "lines": lines}
    return data | ({"job_seconds": profile.job_seconds} if profile.job_seconds else {})


def _memory_to_data(memory: DeviceMemory) -> dict[str, Any]:
    data = {name: value for name, value in vars(memory).items() if name != "timeline"}
    by_kind = {str(kind): size for kind, size in memory.by_kind.items()}
    return data | {"fit": str(memory.fit), "by_kind": by_kind}


def _memory_from_data(data: Mapping[str, Any]) -> DeviceMemory:
    values = {field.name: data[field.name] for field in fields(DeviceMemory) if field.name in data}
    by_kind = {MemoryKind(kind): size for kind, size in data["by_kind"].items()}
    values.update(fit=Fit(data["fit"]), by_kind=by_kind)
    return DeviceMemory(**values)


def _finding_from_data(data: Mapping[str, Any]) -> Finding:
    values = {field.name: data[field.name] for field in fields(Finding) if field.name in data}
    values |= {"rule": Rule(data["rule"]), "severity": Severity(data["severity"])}
    if used_at := data.get("used_at"):
        values["used_at"] = _location_from_data(used_at)
    if fix := data.get("fix"):
        values["fix"] = FixSafety(fix)
    return Finding(**values)
