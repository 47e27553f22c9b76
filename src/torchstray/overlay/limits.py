"""What the overlay cannot do, in words for the user."""

import re

from torchstray.overlay import disk
from torchstray.overlay.tree import NO_ROOM, Tree

NOT_PROTECTED = (
    "Database servers, cloud storage, the rest of the network and /dev/shm are not protected, and downloads "
    "into well-known caches, such as those of torch and Hugging Face, are kept."
)
NO_BACKSTOP = (
    "This system has no Landlock (Linux 5.19 or newer), so a write from a native library or a program that "
    "torchstray does not know would reach your disk. Those from Python and the usual libraries do not."
)
_WAY_OUT = "That is a limit of torchstray, not a fault of the program. `torchstray run` uses real files."
_REFUSED = re.compile(r"permission denied|os error 13\b|errno\W+13\b|readonly database", re.IGNORECASE)
_MISSING = re.compile(r"no such file|not found|not exist|(cannot|can't|could not|unable to|failed to) ", re.I)
_WORD = re.compile(r"[^\s'\"`:,;()\[\]<>=]+")


def limit_behind(failure: str, tree: Tree, *, has_backstop: bool) -> str | None:
    if NO_ROOM in failure:
        return f"The program changes a file in place that is too large to copy. {_WAY_OUT}"
    if has_backstop and _REFUSED.search(failure):
        return f"A write that could not be sent to the scratch folder was refused. {_WAY_OUT}"
    if has_backstop and "returned non-zero exit status" in failure and "python" not in failure:
        return f"Another program failed, and may have been refused a write to your disk. {_WAY_OUT}"
    # Python's own calls see the overlay, so what they miss is really missing.
    if _MISSING.search(failure) and "[Errno 2] No such file or directory: '" not in failure:
        for word in _WORD.findall(failure):
            if "/" in word or "." in word.strip("."):
                path = word.rstrip(".")
                if _is_only_in(tree, path) or _is_only_in(tree, path.rpartition("/")[0]):
                    return f"Native code did not find {path}, as it is in the scratch folder. {_WAY_OUT}"
    return None


def _is_only_in(tree: Tree, path: str) -> bool:
    try:
        entry = tree.find(path)
    except (OSError, ValueError):
        return False
    return bool(path and disk.status(entry.stored) and not disk.status(path))
