"""Edit the source of a notebook's cells inside its JSON, so that every other byte stays."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

from torchstray.lint.files.source import Edit, edited

_DECODER = json.JSONDecoder()
_PUNCTUATION = re.compile(r"[\s,:]*")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_CHARACTER = re.compile(r"\\ud[89ab]\w\w\\ud[c-f]\w\w|\\u\w{4}|\\.|.", re.IGNORECASE)


def with_edited_cells(content: bytes, edits: Mapping[int, Sequence[Edit]]) -> bytes:
    """`edits` has those of each cell's text, by the cell's index."""
    # Named with its byte order, a codec keeps a byte order mark as a character.
    encoding = json.detect_encoding(content).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if content.startswith(b"\xff") else "-be"
    text = content.decode(encoding, "surrogatepass")
    cells, _ = _member(text, text.index("{"), "cells")
    found = [
        in_json
        for index, (start, _) in enumerate(_values(text, cells))
        if index in edits
        for in_json in _edits_in_json(text, *_member(text, start, "source"), edits[index])
    ]
    return edited(text, found).encode(encoding, "surrogatepass")


def _values(text: str, bracket: int) -> Iterator[tuple[int, int]]:
    """The spans of an array's elements, or of an object's keys and values in turn."""
    end = bracket + 1
    while (gap := _PUNCTUATION.match(text, end)) and text[gap.end()] not in "]}":
        _, end = _DECODER.raw_decode(text, gap.end())
        yield gap.end(), end


def _member(text: str, brace: int, key: str) -> tuple[int, int]:
    spans = list(_values(text, brace))
    return {
        json.loads(text[slice(*name)]): value for name, value in zip(spans[::2], spans[1::2], strict=True)
    }[key]


def _edits_in_json(text: str, start: int, end: int, edits: Sequence[Edit]) -> Iterator[Edit]:
    """The source between `start` and `end` is one string, or an array with a string for each line."""
    strings = list(_STRING.finditer(text, start, end))
    offsets = [
        character.start()
        for string in strings
        for character in _CHARACTER.finditer(text, string.start() + 1, string.end() - 1)
    ] + [strings[-1].end() - 1]
    if len(strings) > 1:
        between_lines = text[strings[0].end() - 1 : strings[1].start() + 1]
    else:
        between_lines = f'",{text[start + 1 : strings[0].start()]}"' if text[start] == "[" else ""
    for edit in edits:
        lines = (json.dumps(line, ensure_ascii=text.isascii())[1:-1] for line in edit.text.split("\n"))
        yield Edit(offsets[edit.start], offsets[edit.end], f"\\n{between_lines}".join(lines))
