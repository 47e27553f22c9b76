"""Ways in which jobs look for their last checkpoint. Each looks, saves, and must then find what it saved."""

from pathlib import Path

import pytest

from torchstray.dry_run.journal import Reached
from torchstray.dry_run.resuming import place_to_resume_from

SAVE = """
os.makedirs("runs/step-9", exist_ok=True)
Path("runs/step-9/tmp").write_text("weights")
os.replace("runs/step-9/tmp", "runs/step-9/model.pt")
os.system("ln -sfn step-9 runs/latest")
Path("runs/latest_step.txt").write_text("9")
"""
LOOKS = [
    "found = os.path.exists('runs/latest/model.pt')",
    "found = Path('runs/latest').is_symlink()",
    "found = Path('runs/latest').resolve().is_dir()",
    "found = os.path.isfile('runs/latest_step.txt')",
    "found = glob.glob('runs/*/model.pt')",
    "found = glob.glob('**/model.pt', recursive=True)",
    "found = sorted(Path('runs').rglob('*.pt'))",
    "found = [files for _, _, files in os.walk('runs')]",
    "os.makedirs('runs', exist_ok=True)\nfound = os.listdir('runs')",
    "if found := os.path.isdir('runs'):\n    pass\nelse:\n    os.mkdir('runs')",
    "try:\n    found = Path('runs/latest/model.pt').read_text()\nexcept FileNotFoundError:\n    found = None",
]


@pytest.mark.parametrize("look", LOOKS)
def test_a_look_leads_to_a_second_launch(look, overlay):
    def run(code):
        names = {"Path": Path}
        with overlay.redirecting():
            exec(f"import glob, os\n{code}", names)
        return names["found"]

    assert not run(look + SAVE)
    assert place_to_resume_from(overlay.searches(), {Reached.SAVE})
    assert run(look)
