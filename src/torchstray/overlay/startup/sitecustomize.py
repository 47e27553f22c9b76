"""Enters the parent's overlay, and hands over to any other `sitecustomize`.

Every Python that the program starts runs this, so it uses no new syntax.
"""

import os
import sys
from importlib import import_module

_FOLDER = "_TORCHSTRAY_OVERLAY"
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def _enter(folder: str) -> None:
    # A Python of another installation may lack torchstray. The overlay needs only the standard library.
    if "torchstray" not in sys.modules and not import_module("importlib.util").find_spec("torchstray"):
        package = sys.modules["torchstray"] = type(sys)("torchstray")
        package.__path__ = [_PACKAGE]
    import_module("torchstray.overlay").Overlay.at(folder).enter()


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.join(entry, "sitecustomize.py") != __file__]
    if _FOLDER in os.environ and sys.version_info >= (3, 11):
        try:
            _enter(os.environ[_FOLDER])
        except Exception as error:
            # Python would print the error and go on, to write to the user's disk.
            if os.path.isdir(os.environ[_FOLDER]):  # If not, the run is over.
                sys.stderr.write("torchstray: cannot protect your files: " + repr(error) + "\n")
            os._exit(2)
    # If there is no other, Python takes the error to mean that there was none at all, and says nothing.
    del sys.modules[__name__]
    import_module(__name__)
