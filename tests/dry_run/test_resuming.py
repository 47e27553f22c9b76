"""Which searches for a file are worth a second launch."""

import pytest

from torchstray.dry_run.journal import Reached
from torchstray.dry_run.resuming import place_to_resume_from
from torchstray.overlay import Search


@pytest.mark.parametrize(
    ("body", "resumes"),
    [
        ("    load(path)\n", True),
        ("    # For Windows.\n    os.remove(path)\nsave(path)\n", False),
        ("    os.remove(lock)\n\n    load(path)\n", True),
    ],
)
def test_a_file_that_is_looked_for_only_to_be_removed_is_not_resumed_from(tmp_path, body, resumes):
    script, saved = tmp_path / "job.py", tmp_path / "last.pt"
    script.write_text(f"if os.path.exists(path):\n{body}")
    place = place_to_resume_from([Search(saved, str(script), 1, (saved,))], [Reached.SAVE])
    assert place == (saved if resumes else None)
