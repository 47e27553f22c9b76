"""Splits a shell's command line into simple commands and their words. Enough to find the paths in it."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

_TOKEN = re.compile(
    r"""(?P<redirection>\d*(?:&>>?|>>|>[&|]?|<+))|(?P<separator>[;&|()`\n]+)"""
    r"""|(?P<word>(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|[^\s;&|()`<>'"\\])+)"""
)
_PREFIXES = {"do", "then", "else", "if", "while", "!", "{", "time", "nohup", "exec", "env", "command"}


@dataclass(frozen=True)
class Word:
    text: str
    """Without quotes, and with variables and `~` expanded."""
    start: int
    end: int
    """Characters in a command line. In a list of arguments, both are the index."""


@dataclass
class Command:
    words: list[Word] = field(default_factory=list)
    inputs: list[Word] = field(default_factory=list)
    outputs: list[Word] = field(default_factory=list)
    """Files after `<`, and after `>` or `>>`."""

    @property
    def program(self) -> str:
        return os.path.basename(self.words[0].text) if self.words else ""

    @property
    def operands(self) -> list[Word]:
        return [word for word in self.words[1:] if not word.text.startswith("-") or "=" in word.text]


def commands_in(line: str) -> Iterator[Command]:
    command, redirection = Command(), ""
    for token in _TOKEN.finditer(line):
        if token["separator"]:
            yield command
            command = Command()
        elif token["word"]:
            word = Word(_expanded(token["word"]), *token.span())
            if redirection:
                if not redirection.endswith(("&", "<<")):
                    (command.outputs if ">" in redirection else command.inputs).append(word)
            elif command.words or not (word.text in _PREFIXES or re.match(r"\w+=", word.text)):
                command.words.append(word)
        redirection = token["redirection"]
    yield command


def _expanded(word: str) -> str:
    try:
        text = "".join(shlex.split(word))
    except ValueError:
        return word
    text = text if word.startswith("'") else os.path.expandvars(text)
    return os.path.expanduser(text) if word.startswith("~") else text
