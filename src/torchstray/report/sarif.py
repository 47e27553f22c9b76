"""SARIF 2.1.0, which code scanning services and editors read."""

import json
import os
import re
from typing import Any
from urllib.parse import quote

from torchstray.report import dry_run, wording
from torchstray.report.finding import Finding
from torchstray.report.report import Report
from torchstray.report.sources import Sources
from torchstray.rules import Rule
from torchstray.rules.catalogue import page

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_ROOT = "%SRCROOT%"
_LINK = re.compile(r"\[([^\[\]]*)\](?=\()")

Data = dict[str, Any]


def render(report: Report, sources: Sources, version: str) -> str:
    rules = sorted({Rule(finding.rule) for finding in report.findings})
    sections = dry_run.sections(report.dry_run, sources)
    shortcuts = (
        " ".join([f"{each.label}: {each.heading}", "; ".join(each.rows)]).rstrip() for each in sections
    )
    notices = [
        {"level": "note", "message": _message(each)}
        for each in (report.summary, *shortcuts, *report.caveats)
        if each
    ]
    run = {
        "tool": {"driver": {"name": "torchstray", "version": version, "rules": list(map(_rule, rules))}},
        "originalUriBaseIds": {_ROOT: {"uri": sources.directory.as_uri().removesuffix("/") + "/"}},
        "invocations": [{"executionSuccessful": report.complete, "toolExecutionNotifications": notices}],
        "results": [_result(finding, rules.index(finding.rule), sources) for finding in report.findings],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(rule: Rule) -> Data:
    about = page(rule)
    return {
        "id": rule,
        "shortDescription": {"text": about.summary},
        "fullDescription": {"text": " ".join(about.what.split())},
        "help": {"text": about.markdown, "markdown": about.markdown},
    }


def _result(finding: Finding, rule_index: int, sources: Sources) -> Data:
    in_cell = f"Cell {finding.cell}, line {finding.line}: " if finding.cell else ""
    result: Data = {
        "ruleId": finding.rule,
        "ruleIndex": rule_index,
        "level": finding.severity,
        "message": _message(in_cell + wording.explanation(finding, sources)),
    }
    location = _location(finding.file, finding.line, finding.cell, sources) if finding.file else {}
    if finding.path:
        location["logicalLocations"] = [{"fullyQualifiedName": finding.path, "kind": "member"}]
    if location:
        result["locations"] = [location]
    if at := finding.used_at:
        used = _location(at.file, at.line, at.cell, sources)
        result["relatedLocations"] = [{"id": 1, "message": _message("Used here."), **used}]
    return result


def _location(file: str, line: int | None, cell: int | None, sources: Sources) -> Data:
    path = sources.absolute(file)
    artifact = {"uri": path.as_uri()}
    if path.is_relative_to(sources.directory):
        relative = path.relative_to(sources.directory).as_posix()
        artifact = {"uri": quote(os.fsencode(relative)), "uriBaseId": _ROOT}
    # A region counts the lines of the file, which for a notebook is JSON: the cell goes beside it.
    region = {"startLine": line if line and cell is None else 1}
    location: Data = {"physicalLocation": {"artifactLocation": artifact, "region": region}}
    if cell is not None:
        location["properties"] = {"cell": cell, "line": line}
    return location


def _message(text: str) -> Data:
    """SARIF reads `{0}` as a placeholder, and `[0](x)`, as in `self.heads[0](x)`, as a link."""
    return {"text": _LINK.sub(r"\\[\1\\]", text).replace("{", "{{").replace("}", "}}")}
