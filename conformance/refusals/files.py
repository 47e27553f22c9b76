"""Where the surveys and recordings are kept."""

import json
from pathlib import Path
from typing import Any

CAPABILITIES = ("8.0", "3.7", "7.5", "8.6", "8.9", "9.0")
USUAL = CAPABILITIES[0]

_ROOT = Path(__file__).parents[2]
RULES = _ROOT / "src/torchstray/devices/cuda/operators/recorded.json"
VERDICTS = Path(__file__).with_name("recorded") / "opinfo.json"
PROBE_OUTCOMES = VERDICTS.with_name("probes.json")


def survey_file(capability: str, part: str) -> Path:
    return _ROOT / f".cache/refusals/{part}-{capability}.json"


def read_survey(capability: str, part: str) -> dict[str, Any]:
    return json.loads(survey_file(capability, part).read_text())["found"]


def write_by_line(file: Path, parts: dict[str, Any]) -> None:
    """JSON with one line for each entry of each part, so that a diff can be read."""

    def text(part: Any) -> str:
        if isinstance(part, dict):
            return "{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in part.items()) + "\n}"
        return json.dumps(part, indent=0)

    file.parent.mkdir(exist_ok=True)
    file.write_text(
        "{" + ",\n".join(f"{json.dumps(name)}: {text(part)}" for name, part in parts.items()) + "}\n"
    )
