"""Run `torchstray check` on ten published code bases, hold its findings against verdicts, and try its fixes.

    python field/check.py

`check_verdicts.json` has a model-labelled verdict on each finding of the first run on this code. The trial
fails if a real one is no longer reported, if a finding has no verdict, or if a fixed file does not compile.
Nothing of the code bases is run. They are downloaded once, into .cache/field-check/projects.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CACHE = Path(__file__).resolve().parents[1] / ".cache" / "field-check" / "projects"
VERDICTS = json.loads(Path(__file__).with_name("check_verdicts.json").read_text())
RESEARCH = (
    "capreolus==0.2.6",
    "graphgym==0.4.0",
    "joeynmt==2.3.0",
    "pydgn==1.6.0",
    "pyterrier-dr==0.8.1",
)
LIBRARIES = (
    "flambe==0.4.18",
    "libmultilabel==0.10.0",
    "pytext-nlp==0.3.3",
    "pytorch-nlp==0.5.0",
    "torchnmf==0.3.5",
)
DOWNLOAD = ("-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "--ignore-requires-python")


def unpacked(release):
    folder = CACHE / release
    if not folder.exists():
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run([sys.executable, *DOWNLOAD, "-d", scratch, release], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(folder)
    return folder


def check(folder, *flags):
    """The errors and warnings in a project, by the keys of the verdicts."""
    command = [sys.executable, "-m", "torchstray", "check", "--format", "json", *flags]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=False)
    if done.returncode not in (0, 1):
        sys.exit(f"check ended with status {done.returncode} in {folder}")
    findings = (each for each in json.loads(done.stdout)["findings"] if each["severity"] != "note")
    return {
        f"{(folder / each['file']).relative_to(folder)}:{each['line']} {each['rule']}": each
        for each in findings
    }


def try_release(release):
    """Check a copy, apply its safe fixes, and give the findings."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(unpacked(release), Path(scratch, "project"))).resolve()
        (folder / "pyproject.toml").touch()
        findings = check(folder)
        files = sorted({folder / each["file"] for each in findings.values() if each["fix"] == "safe"})
        if files:
            check(folder, "--fix", *files)
        for file in files:
            compile(file.read_bytes(), file, "exec")
    safe = sum(each["fix"] == "safe" for each in findings.values())
    print(f"{release}: {len(findings)} findings, {safe} safe fixes")
    return findings


def main():
    found = {key for release in (*RESEARCH, *LIBRARIES) for key in try_release(release)}
    for severity in ("error", "warning"):
        judged = [each["real"] for each in VERDICTS.values() if each["severity"] == severity]
        print(f"{severity}s of the first run: {len(judged)} found, {sum(judged)} real")
    real = {key for key, each in VERDICTS.items() if each["real"]}
    print(f"now reported: {len(found & real)} real, {len(found & (VERDICTS.keys() - real))} false")
    faults = [f"no longer reported: {key}" for key in sorted(real - found)]
    faults += [f"has no verdict: {key}" for key in sorted(found - VERDICTS.keys())]
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main())
