"""Writing text to a stream: in colour if it is a terminal. Only then is rich imported, which takes time."""

import os
from dataclasses import dataclass
from typing import TextIO

from torchstray.report import text
from torchstray.report.finding import Severity
from torchstray.report.report import Report
from torchstray.report.sources import Sources
from torchstray.report.spans import Role

# The terminal's own palette, which its user has made legible on their background.
_STYLES: dict[Role | Severity, str] = {
    Severity.ERROR: "bold red",
    Severity.WARNING: "bold yellow",
    Severity.NOTE: "bold cyan",
    Role.PLAIN: "",
    Role.STRONG: "bold",
    Role.FAINT: "dim",
    Role.MARGIN: "bold blue",
    Role.REMEDY: "green",
    Role.GOOD: "bold green",
}
_WIDEST = 110
_ASCII_DRAWING = str.maketrans({"├": "|", "│": "|", "└": "`", "─": "-", "…": "...", "█": "#"})


@dataclass(frozen=True)
class StandardStream:
    """stdout or stderr as it was before the user's program ran, which may replace, close or detach it."""

    stream: TextIO
    descriptor: int

    def usable(self) -> TextIO:
        try:
            self.stream.flush()
        except (ValueError, RuntimeError):  # The latter if a signal came in the middle of a write.
            return os.fdopen(self.descriptor, "w", closefd=False)
        return self.stream


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show(report: Report, sources: Sources, stream: TextIO) -> None:
    """Write `report` in the text format."""
    if not wants_colour(stream):
        write(text.render(report, sources), stream)
        return

    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream, force_terminal=True, force_jupyter=False)
    lines = text.layout(report, sources, min(console.width, _WIDEST))
    styled = (
        Text.assemble(*((_encodable(part, stream), _STYLES[role]) for part, role in line)) for line in lines
    )
    console.print(Text("\n").join(styled), soft_wrap=True)


def show_markdown(markdown: str, stream: TextIO) -> None:
    if not wants_colour(stream):
        write(markdown, stream)
        return

    from rich.console import Console
    from rich.markdown import Markdown
    from rich.theme import Theme

    # Rich's own style for inline code has a black background.
    console = Console(file=stream, force_terminal=True, theme=Theme({"markdown.code": "cyan"}))
    console.print(Markdown(markdown, code_theme="ansi_dark"), width=min(console.width, _WIDEST))


def write(content: str, stream: TextIO) -> None:
    stream.write(_encodable(content, stream))
    stream.flush()


def _encodable(content: str, stream: TextIO) -> str:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        content.encode(encoding)
    except UnicodeEncodeError:
        return content.translate(_ASCII_DRAWING).encode(encoding, "backslashreplace").decode(encoding)
    return content
