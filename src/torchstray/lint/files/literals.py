"""Leave long tables of data out of what is parsed. The parser needs about a kilobyte for each element."""

import re
from dataclasses import dataclass

STRING_OR_COMMENT = (
    r"'''(?:[^'\\]++|\\.|'(?!''))*+'''|\"\"\"(?:[^\"\\]++|\\.|\"(?!\"\"))*+\"\"\""
    r"|'(?:[^'\\\r\n]++|\\\r\n|\\.)*+'|\"(?:[^\"\\\r\n]++|\\\r\n|\\.)*+\"|\#[^\r\n]*"
)
"""A pattern, for `re.DOTALL`."""

_LONG_TABLE = 20_000
"""In characters."""
_DATUM = rf"[\s:+-]++|\.?\d[\w.]*+|(?:True|False|None)\b|(?:\b[bru])?(?:{STRING_OR_COMMENT})"
_TOKEN = re.compile(
    rf"(?P<open>[(\[{{])|(?P<close>[)\]}}])|(?P<comma>,(?:,|{_DATUM})*+)|(?:{_DATUM})++|(?P<code>\w+|.)",
    re.DOTALL,
)


@dataclass(slots=True)
class _Bracket:
    after_first_comma: int | None = None
    holds_code: bool = False


def without_long_tables(text: str) -> str:
    """Blank all but the first element of each long bracket of literals. Lines and byte columns stay."""
    if text.count(",") < _LONG_TABLE:
        return text
    pieces, done = [], 0
    for start, end in _long_tables(text):
        pieces += [text[done:start], _blanked(text[start:end])]
        done = end
    return "".join(pieces) + text[done:]


def _long_tables(text: str) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    brackets = [_Bracket()]
    for token in _TOKEN.finditer(text):
        match token.lastgroup:
            case "open":
                brackets.append(_Bracket())
            case "code":
                brackets[-1].holds_code = True
            case "comma" if brackets[-1].after_first_comma is None:
                brackets[-1].after_first_comma = token.start() + 1
            case "close" if len(brackets) > 1:
                closed = brackets.pop()
                brackets[-1].holds_code |= closed.holds_code
                start = closed.after_first_comma
                if start and not closed.holds_code and token.start() - start > _LONG_TABLE:
                    while spans and spans[-1][0] > start:
                        spans.pop()
                    spans.append((start, token.start()))
    return spans


def _blanked(text: str) -> str:
    spaces = bytes(byte if byte in b"\r\n" else ord(" ") for byte in range(256))
    return text.encode(errors="surrogatepass").translate(spaces).decode()
