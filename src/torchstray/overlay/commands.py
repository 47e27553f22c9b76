"""Runs other programs, such as `mkdir`, `rm`, `cp` and `tar`, on the overlay.

They know nothing of it. So the paths that a command names are made complete in the overlay, and it is
started in the overlay's copy of the working folder, with its absolute paths moved there too. A write to a
path that it does not name may follow a placeholder, and is then for the backstop to refuse.
"""

import functools
import glob
import inspect
import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torchstray.compat.patching import Patch
from torchstray.overlay import disk
from torchstray.overlay.file_calls import working_folder
from torchstray.overlay.redirected import Redirected
from torchstray.overlay.shell import Command, Word, commands_in
from torchstray.overlay.tree import Entry, Tree

_PYTHON = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed")
_SHELLS = {"sh", "bash", "zsh", "dash"}
_TAKE_TEXT = {"echo", "printf", "export"}
_LEAVE_CONTENT = {
    "cd",
    "mkdir",
    "rm",
    "rmdir",
    "mv",
    "ln",
    "ls",
    "test",
    "[",
    "du",
    "df",
    "cat",
    "head",
    "tail",
}
_LEAVE_CONTENT |= {"wc", "grep", "md5sum", "sha256sum"}
_COPY = {"cp", "rsync", "install"}
_MOST_ENTRIES, _MOST_BYTES = 2000, 64 * 2**20
"""Of the real files that a command names, and may only read, this much is copied in case it writes them."""
_REASON = "Another program would act on the real disk."


class Commands:
    def __init__(self, tree: Tree, variables: dict[str, str]) -> None:
        """`variables` are those by which a Python enters the overlay."""
        self._tree = tree
        self._variables = variables

    def patches(self) -> Iterator[Patch]:
        system, start = os.system, subprocess.Popen.__init__
        signature = inspect.signature(start)

        def run_line(command: Any) -> int:
            line, folder = self._line(os.fsdecode(command), self._tree.find("."))
            return system(f"cd {shlex.quote(folder)} || exit; {line}")

        @functools.wraps(start)
        def start_process(*args: Any, **kwargs: Any) -> None:
            call = signature.bind(*args, **kwargs)
            call.arguments.update(self._process(call.arguments))
            start(*call.args, **call.kwargs)

        yield Patch(os, "system", Redirected(system, run_line), _REASON)
        yield Patch(subprocess.Popen, "__init__", start_process, _REASON)

    def _process(self, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments of `Popen` that must change."""
        folder = self._tree.find(os.fsdecode(given.get("cwd") or "."))
        command = given["args"]
        words = [
            os.fsdecode(w) for w in ([command] if isinstance(command, str | bytes | os.PathLike) else command)
        ]
        if not (words and disk.is_folder(folder.stored)):
            return {"cwd": folder.stored}
        if given.get("shell"):
            words[0], start = self._line(words[0], folder)
        elif os.path.basename(words[0]) in _SHELLS and len(words) > 2 and re.fullmatch(r"-\w*c", words[1]):
            words[2], start = self._line(words[2], folder)
        else:
            words, start = self._arguments(words, folder)
        return {"args": words, "cwd": start, "env": self._environment(given.get("env"))}

    def _environment(self, given: Any) -> dict[str, str]:
        """A program may build its child's environment from nothing, or replace PYTHONPATH."""
        environment = {
            os.fsdecode(k): os.fsdecode(v) for k, v in (os.environ if given is None else given).items()
        }
        startup, path = self._variables["PYTHONPATH"], environment.get("PYTHONPATH", "")
        if startup not in path.split(os.pathsep):
            path = os.pathsep.join(filter(None, [startup, path]))
        return {**self._variables, **environment, "PYTHONPATH": path}

    def _arguments(self, words: Sequence[str], folder: Entry) -> tuple[list[str], str]:
        command = Command([Word(text, index, index) for index, text in enumerate(words)])
        if not self._uses_files(command, folder):
            return list(words), working_folder(self._tree, folder)
        moved = {word.start: text for word, text in self._prepare(command, folder)}
        return [moved.get(index, text) for index, text in enumerate(words)], self._start(folder)

    def _line(self, line: str, folder: Entry) -> tuple[str, str]:
        commands = list(commands_in(line))
        if not any(self._uses_files(command, folder) for command in commands):
            return line, working_folder(self._tree, folder)
        moved: list[tuple[Word, str]] = []
        current = folder
        for command in commands:
            moved += self._prepare(command, current)
            if command.program == "cd" and command.operands:
                current = self._find(command.operands[0].text, current)
        for word, text in sorted(moved, key=lambda each: -each[0].start):
            quoted = "".join(
                part if part in "*?" else shlex.quote(part) for part in re.split(r"([*?])", text)
            )
            written = line[word.start : word.end]
            quoted = shlex.quote(self._tree.upper) + written if written.lstrip("'\"")[0] in "/$" else quoted
            line = line[: word.start] + quoted + line[word.end :]
        return line, self._start(folder)

    def _start(self, folder: Entry) -> str:
        return folder.stored if self._tree.is_real(folder) else self._tree.complete_below(folder)

    def _find(self, path: str, folder: Entry, *, follow: bool = True) -> Entry:
        return self._tree.find(os.path.join(folder.path or "/", path), follow=follow)

    def _uses_files(self, command: Command, folder: Entry) -> bool:
        """If not, it runs in the real folder, as a Python does, which enters the overlay by itself."""
        if any(not self._tree.is_real(self._find(w.text, folder)) for w in command.inputs + command.outputs):
            return True
        if command.program == "git":  # In a copy of the folder it would see every file as changed.
            return any(word.text in ("clone", "init") for word in command.operands)
        if _PYTHON.fullmatch(command.program):
            return any(self._is_written(word, folder) for word in command.operands[:1])
        if command.operands or command.program in _LEAVE_CONTENT:
            return True
        return any(self._is_written(word, folder) for word in command.words[:1])

    def _is_written(self, word: Word, folder: Entry) -> bool:
        entry = self._find(word.text, folder)
        return self._tree.is_own(entry) and disk.is_file(entry.stored)

    def _prepare(self, command: Command, folder: Entry) -> Iterator[tuple[Word, str]]:
        """Get ready what the command names. Yields each word that must change, with its new text."""
        operands = [] if command.program in _TAKE_TEXT else command.operands
        if _PYTHON.fullmatch(command.program):
            operands = [word for word in operands[:1] if self._is_written(word, folder)]
        program = [word for word in command.words[:1] if "/" in word.text and self._is_written(word, folder)]
        budget = _Budget(0 if command.program in _LEAVE_CONTENT | _COPY else _MOST_BYTES)
        for word in (*program, *operands, *command.inputs, *command.outputs):
            flag, path = re.findall(r"(?s)^([\w-]+=|)(.*)", word.text)[0]
            with suppress(OSError):  # The command will say what is wrong with the path.
                if self._tree.is_real(self._find(path, folder)):
                    continue
                for match in glob.glob(path, root_dir=folder.path or "/") or [path]:
                    self._expose(match, folder, budget)
                if word in command.outputs:
                    self._tree.writable(self._find(path, folder))
                if path.startswith("/") and self._is_a_path(path, command):
                    yield word, flag + self._tree.upper + self._tree.shown(path)
        if command.program in _COPY and operands:
            target = self._find(operands[-1].text, folder)
            for word in operands[:-1]:
                for match in glob.glob(word.text, root_dir=folder.path or "/"):
                    self._prepare_copy(self._find(match, folder), target)

    def _is_a_path(self, text: str, command: Command) -> bool:
        """And not a pattern for `sed` or `awk`."""
        top = self._tree.find("/" + text.lstrip("/").partition("/")[0])
        return command.program in _LEAVE_CONTENT | _COPY or disk.status(top.stored) is not None

    def _expose(self, path: str, folder: Entry, budget: "_Budget") -> None:
        """The path, and each folder and link on the way to it."""
        names = path.split("/")
        for count in range(1, len(names) + 1):
            start = "/".join(names[:count]) or "/"
            link, entry = self._find(start, folder, follow=False), self._find(start, folder)
            if link.path != entry.path:
                self._tree.link_within(link, entry)
            self._tree.place(entry)
            if not disk.status(entry.stored):
                return
        self._copy_below(entry, budget)

    def _copy_below(self, entry: Entry, budget: "_Budget") -> None:
        tree = self._tree
        if disk.is_folder(entry.stored):
            folder = entry._replace(stored=tree.complete_below(entry))
            for each in tree.own_entries(folder) if budget.take(0) and not tree.is_real(entry) else ():
                if budget.take(0):
                    self._copy_below(each, budget)
        elif disk.is_file(entry.stored) and budget.take(disk.stat(entry.stored).st_size):
            tree.writable(entry)
        else:
            tree.exposed(entry)

    def _prepare_copy(self, source: Entry, target: Entry) -> None:
        """Whatever a copy could overwrite, however large. Programs differ on where a folder lands."""
        self._prepare_overwrite(source, target)
        if disk.is_folder(target.stored):
            self._prepare_overwrite(source, self._find(source.name, target))

    def _prepare_overwrite(self, source: Entry, target: Entry) -> None:
        if disk.is_file(target.stored):
            self._tree.writable(target)
        elif disk.is_folder(target.stored) and disk.is_folder(source.stored):
            self._tree.complete(target)
            for name in set(self._tree.names(source)) & set(self._tree.names(target)):
                self._prepare_overwrite(self._tree.child(source, name), self._find(name, target))


class _Budget:
    def __init__(self, size: int) -> None:
        self._size, self._entries = size, _MOST_ENTRIES if size else 0

    def take(self, size: int) -> bool:
        if self._entries <= 0 or size > self._size:
            return False
        self._size, self._entries = self._size - size, self._entries - 1
        return True
