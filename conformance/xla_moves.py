"""What a move to XLA keeps, and what torch_xla's API does: `python -m conformance.xla_moves ACTION`.

`record` writes what real torch-xla answers, `check` asks it again, and `compare` asks the simulation.
"""

import json
import sys
from pathlib import Path
from typing import Any

from conformance.mixes.record import start_xla
from torchstray.selfcheck.move_probes import questions
from torchstray.selfcheck.outcomes import describe_error

_RECORDED = Path(__file__).with_suffix(".json")
QUESTIONS = questions("xla")


def answer(name: str) -> Any:
    try:
        return QUESTIONS[name]("xla")
    except Exception as error:
        return describe_error(error)


def recorded() -> dict[str, Any]:
    return json.loads(_RECORDED.read_text())


def main(action: str) -> int:
    if action == "compare":
        from torchstray.devices.simulation import Simulation

        with Simulation("xla"):
            answers = {name: answer(name) for name in QUESTIONS}
    else:
        start_xla()
        answers = {name: answer(name) for name in QUESTIONS}
    if action == "record":
        _RECORDED.write_text(json.dumps(answers, indent=1) + "\n")
    wrong = {name: real for name, real in recorded().items() if answers[name] != real}
    for name, real in wrong.items():
        print(f"{name}: {answers[name]}, but the recording has {real}")
    print(f"{action}: {len(answers) - len(wrong)} of {len(answers)} answers about XLA match the recording.")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
