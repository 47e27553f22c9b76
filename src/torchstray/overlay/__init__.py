"""Sends a program's writes to a scratch folder. It sees them in place, and the user's disk does not change.

    with scratch_overlay() as overlay:
        subprocess.run([sys.executable, "train.py"], env=overlay.environment())
        print(overlay.changes())

`tree` keeps the files. `file_calls`, `native_calls` and `commands` send Python, native libraries and other
programs to it, and `landlock` refuses any write that none of them caught. Nothing here imports torch.
"""

from torchstray.overlay.changes import Change, ChangeKind
from torchstray.overlay.scratch import Overlay, OverlayError, is_in_overlay, scratch_overlay
from torchstray.overlay.searches import Search

__all__ = ["Change", "ChangeKind", "Overlay", "OverlayError", "Search", "is_in_overlay", "scratch_overlay"]
