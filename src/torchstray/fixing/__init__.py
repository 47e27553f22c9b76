"""`run --fix` and `dry-run --fix`: from the findings of a run to edits that another run has proved.

1. `trials.py` runs a version of the program with no file changed. `recording.py` is on in its processes.
2. `edits/` proposes edits for each finding, best first, from what `probes.py` saw on its lines.
3. `search.py` tries them, and keeps those that pass `proof.py`. `account.py` tells the user.
"""

import torch  # noqa: F401 - Before any module of ours is half loaded: see `diagnose.subprocesses`.
