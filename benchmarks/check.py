"""Time `torchstray check` against a process that only parses the same files.

    python benchmarks/check.py [FOLDER ...]    # by default timm and transformers, which `make bench` unpacks

Both run as whole processes, in turns. Times are CPU seconds, the least of the rounds.
"""

import os
import subprocess
import sys
from pathlib import Path

TREES = Path(".cache/field-check/libraries")
PARSE = """
import ast, pathlib, sys
for file in pathlib.Path(sys.argv[1]).rglob("*.py"):
    ast.parse(file.read_bytes())
"""
CHECK = ["-m", "torchstray", "check", "--jobs", "1"]
# An installed package has its bytecode, so the first round writes it even where that is switched off.
INSTALLED = os.environ | {
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": str(Path(".cache/bytecode").absolute()),
}


def measure(*words):
    """The CPU seconds and the peak megabytes of one Python process."""
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL, env=INSTALLED)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        sys.exit(f"{words} ended with status {process.returncode}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def report(folder):
    lines = {file: file.read_bytes().count(b"\n") for file in folder.rglob("*.py")}
    total = sum(lines.values())
    rounds = [
        (measure("-c", PARSE, folder), measure(*CHECK, folder)) for _ in range(5 if total < 500_000 else 1)
    ]
    (parse, _), (check, memory) = map(min, zip(*rounds, strict=True))
    print(
        f"{folder.name}: {total:,} lines, parse {parse:.2f} s, check {check:.2f} s,"
        f" {check / parse:.1f}x, {memory:.0f} MB"
    )
    models = sorted((file for file in lines if b"nn.Module)" in file.read_bytes()), key=lines.get)
    for label, file in (("median", models[len(models) // 2]), ("longest", models[-1])):
        seconds, _ = min(measure(*CHECK, file) for _ in range(5))
        print(f"  {label} file with a module, {file.name}: {lines[file]:,} lines, {seconds:.2f} s")


if __name__ == "__main__":
    for folder in [*map(Path, sys.argv[1:])] or [TREES / "timm", TREES / "transformers"]:
        if not folder.is_dir():
            sys.exit(f"There is no folder {folder}. `make bench` unpacks the default ones.")
        report(folder)
