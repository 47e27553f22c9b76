"""Where pip and system packages put libraries."""

from pathlib import PurePath

LIBRARY_FOLDERS = frozenset({"site-packages", "dist-packages"})


def is_in_library_folder(file: str) -> bool:
    return not LIBRARY_FOLDERS.isdisjoint(PurePath(file).parts)
