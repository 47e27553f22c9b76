"""Turn the text of a notebook's cell into plain Python, line for line, as IPython would read it."""

import ast
import re
import warnings
from dataclasses import dataclass, field

from torchstray.lint.files.literals import STRING_OR_COMMENT, without_long_tables
from torchstray.lint.files.source import LINE

_PROMPTS = (
    re.compile(r"[ \t]*(?:>>>|\.\.\.)(?: |(?=[\r\n])|$)"),
    re.compile(r"[ \t]*(?:In \[\d+\]: |\.{3,}: ?)"),
)
_FIRST_PROMPT = re.compile(r"\s*(?:>>>|In \[\d+\]: )")
_CELL_MAGIC = re.compile(r"\s*%%(\w+)(?![\w?])")
_MAGICS_THAT_RUN_PYTHON = frozenset({"time", "timeit", "capture", "prun", "debug"})
_TARGET = r"[\w.,*()\[\]'\" ]++"
_TIMED = re.compile(rf"[ \t]*+(?:{_TARGET}=[ \t]*)?(%time[ \t]+)(?=[^\s%!-])")
_COMMAND = re.compile(
    rf"""[ \t]*+(?:
        [%!?,;/]                                # %magic, !shell, ?help, and calls without parentheses
      | {_TARGET}=[ \t]*[%!]                    # files = !ls
      | [\w.*\[\]-]++\?\??\s*$                  # name?
      | (?:pip|conda|mamba|micromamba|uv|cd|ls|ll|pwd|cat|mkdir|rmdir|rm|cp|mv|env|run|load_ext|matplotlib
          |time|timeit|autoreload|tensorboard|history|who|whos|reset)   # magics that need no %
        [ ]+(?!(?:and|or|if|in|is|not)\b)(?:[\w"'$~]|[./-]+(?![\s=]))
    )""",
    re.VERBOSE,
)
_LEXEME = re.compile(rf"{STRING_OR_COMMENT}|\\\r?\n|[()\[\]{{}}]|\r\n|[\r\n]", re.DOTALL)


@dataclass
class PythonCell:
    """A cell as Python. A command is blanked, and what IPython takes off a line is cut."""

    lines: list[str]
    cuts: list[tuple[int, int, int]] = field(default_factory=list)
    """The index of a line, a column of what is left of it, and how many characters were cut there."""
    margin: str = ""
    """The indentation that all the lines had."""
    skipped: list[int] = field(default_factory=list)
    """The lines where a magic or a shell command starts, from 1."""
    error: SyntaxError | None = None
    """Why IPython could not run it either."""

    @property
    def text(self) -> str:
        return "".join(self.lines)

    def cut(self, index: int, start: int, end: int) -> None:
        self.lines[index] = self.lines[index][:start] + self.lines[index][end:]
        self.cuts.append((index, start, end - start))


def blanked(text: str) -> str:
    return re.sub(r"[^\r\n]", " ", text)


def as_python(text: str) -> PythonCell:
    cell = PythonCell(LINE.findall(text))
    if _syntax_error(text) is None:
        return cell
    _cut_prompts(cell)
    _cut_margin(cell)
    magic = _CELL_MAGIC.match(cell.text)
    first = next((index for index, line in enumerate(cell.lines) if line.strip()), 0)
    if magic and magic[1] not in _MAGICS_THAT_RUN_PYTHON:
        return PythonCell(LINE.findall(blanked(text)), skipped=[first + 1])
    if magic:
        cell.lines[first] = blanked(cell.lines[first])
        cell.skipped += [first + 1] * (magic[1] != "time")
        _cut_margin(cell)
    _blank_commands(cell)
    cell.error = _syntax_error(cell.text)
    return cell


def _syntax_error(text: str) -> SyntaxError | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(without_long_tables(text))
    except SyntaxError as error:
        return error
    except (ValueError, RecursionError, MemoryError):
        pass  # Parsing the whole notebook meets it again, and reports it.
    return None


def _cut_prompts(cell: PythonCell) -> None:
    """Code that was pasted from a terminal has `>>>` or `In [1]:` before each line."""
    if any(_FIRST_PROMPT.match(line) for line in LINE.findall(cell.text.lstrip())[:2]):
        for index, line in enumerate(cell.lines):
            if prompt := _PROMPTS[1].match(line) or _PROMPTS[0].match(line):
                cell.cut(index, 0, prompt.end())


def _cut_margin(cell: PythonCell) -> None:
    """Take the first line's indentation off every line that has it."""
    code = (line for line in cell.lines if line.strip() and not line.lstrip().startswith("#"))
    first = next(code, "")
    margin = first[: len(first) - len(first.lstrip(" \t"))]
    cell.margin += margin
    for index, line in enumerate(cell.lines if margin else ()):
        cell.cut(index, 0, len(margin) if line.startswith(margin) else 0)


def _blank_commands(cell: PythonCell) -> None:
    """A line that starts with `%` may continue an expression, so only a statement's first line is tested."""
    lines, text = cell.lines.copy(), cell.text
    index = offset = 0
    while index < len(lines):
        line = lines[index]
        timed = _TIMED.match(line)
        if timed:
            cell.cut(index, *timed.span(1))
        if not timed and _COMMAND.match(line):
            end = offset + sum(map(len, lines[index : _blank_command(cell, index) + 1]))
        else:
            end = _end_of_statement(text, offset)
        while offset < end:
            offset += len(lines[index])
            index += 1


def _end_of_statement(text: str, start: int) -> int:
    depth = 0
    for lexeme in _LEXEME.finditer(text, start):
        first = lexeme[0][0]
        depth += (first in "([{") - (first in ")]}")
        if first in "\r\n" and depth <= 0:
            return lexeme.end()
    return len(text)


def _blank_command(cell: PythonCell, index: int) -> int:
    """Put a `0`, which keeps a block from being empty, in place of a command. Gives its last line."""
    cell.skipped.append(index + 1)
    line = cell.lines[index]
    indent = len(line) - len(line.lstrip(" \t"))
    cell.lines[index] = line[:indent] + "0" + blanked(line[indent + 1 :])
    while line.rstrip().endswith("\\") and index + 1 < len(cell.lines):
        index += 1
        line = cell.lines[index]
        cell.lines[index] = blanked(line)
    return index
