"""What one file of a project says about the findings in all the others."""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torchstray.lint.classes import last_part
from torchstray.lint.diagnostic import Diagnostic
from torchstray.lint.flow.trace import Trace
from torchstray.lint.project import File
from torchstray.rules import Rule

_MAX_LINE = 300
_FILES_OF_A_LIBRARY = 20
"""So many files with modules hold the callers of most of them, and guesses would drown the other findings."""
_MODEL = r"(?:model|net|network|module|encoder|decoder|generator|discriminator|policy|agent)s?\w{0,3}"
_MOVES_A_MODEL = re.compile(
    rf"{_MODEL}(?:\([^\n]*\))?\.(?:cuda\(|to\([^)\n]*(?:dev|cuda|rank|gpu))|DataParallel\(|\bTrainer\(|accelerator\.prepare\(",
    re.IGNORECASE,
)
_MOVE_WORDS = re.compile(r"\.to\(|\.cuda\(|DataParallel\(|Trainer\(|\.prepare\(")
_SETS_DEFAULT = re.compile(
    r"set_default_device\((?!\W*(?:cpu|None|meta))|set_default_tensor_type\([^)\n]*cuda"
)
_MOVES_AN_ATTRIBUTE = re.compile(rf"{_MODEL}(?:\.[\w.]+)?\.(\w+) = [^\n]*(?:device|\.cuda\()", re.IGNORECASE)
_APPLIES_TO_ANOTHER = re.compile(r"(?<!self)\.(\w+) = [^\n]*\bfn\b")
_OPTIMIZER_CLASS = re.compile(r"^class \w+\([\w.]*Optimizer\)", re.MULTILINE)
_TAKES_AN_ATTRIBUTE = re.compile(r"self\.\w+ = (?!self\.)\w+\.(\w+) *$", re.MULTILINE)
_GIVES_TO_AN_OPTIMIZER = re.compile(r"optim\w*\.\w+\([^\n]*\[|[\"']params[\"']: ")
_ATTRIBUTE_AS_AN_ITEM = re.compile(r"\.(\w+)(?=[,\]}])")
_ABOUT_THE_DEFAULT = (Rule.DEFAULT_DEVICE_TENSOR, Rule.UNREGISTERED_TENSOR, Rule.UNREGISTERED_DISTRIBUTION)
_ABOUT_A_MOVE = (*_ABOUT_THE_DEFAULT, Rule.STALE_CACHE, Rule.STALE_DEVICE)


@dataclass(frozen=True)
class ProjectFacts:
    moves_models: bool = False
    """The code shows how its models are used, so there is no need to guess at other callers."""
    files_with_modules: int = 0
    default_device_in: frozenset[Path] = frozenset()
    """The folders and files that run with a GPU as the default device."""
    moved_attributes: frozenset[str] = frozenset()
    """The attributes that code outside their class moves, such as a parent's `_apply`."""
    optimized_attributes: frozenset[str] = frozenset()
    """The attributes that an optimizer is given, or takes, by name."""

    @staticmethod
    def of_file(trace: Trace) -> "ProjectFacts":
        file, text = trace.file, trace.file.source.text
        moves = _code_lines(text, _MOVE_WORDS)
        attributes = {name for line in moves for name in _MOVES_AN_ATTRIBUTE.findall(line)}
        for cls in trace.instances:
            if cls.file is file and "_apply" in cls.own:
                attributes.update(_APPLIES_TO_ANOTHER.findall(file.source.lines_of(cls.own["_apply"].node)))
        sets_default = "set_default_" in text and _sets_default(file.tree)
        return ProjectFacts(
            any(step.verb == "to" for step in trace.steps) or any(map(_MOVES_A_MODEL.search, moves)),
            int(any(cls.file is file for cls in trace.instances)),
            frozenset([_reach_of_default(file)] if sets_default else []),
            frozenset(attributes),
            _optimized_attributes(text),
        )

    @staticmethod
    def union(parts: Iterable["ProjectFacts"]) -> "ProjectFacts":
        parts = list(parts)
        return ProjectFacts(
            any(each.moves_models for each in parts),
            sum(each.files_with_modules for each in parts),
            frozenset().union(*(each.default_device_in for each in parts)),
            frozenset().union(*(each.moved_attributes for each in parts)),
            frozenset().union(*(each.optimized_attributes for each in parts)),
        )

    @property
    def shows_its_callers(self) -> bool:
        """Whether it is a whole project, so that what it does not use is likely not used at all."""
        return self.files_with_modules >= (2 if self.moves_models else _FILES_OF_A_LIBRARY)

    def why_harmless(self, diagnostic: Diagnostic) -> str | None:
        finding = diagnostic.finding
        attribute = (finding.path or "").rpartition(".")[2]
        if finding.rule in _ABOUT_THE_DEFAULT and any(
            map(Path(finding.file or "").is_relative_to, self.default_device_in)
        ):
            return "This project changes the default device, so the tensor may start on the right one."
        if finding.rule in _ABOUT_A_MOVE and attribute in self.moved_attributes:
            return "Other code of this project moves an attribute of this name."
        if diagnostic.is_only_untrained and attribute in self.optimized_attributes:
            return "An optimizer of this project trains an attribute of this name."
        if diagnostic.is_guess and self.moves_models:
            return "The checked code moves its models, and was not seen to use this one in a way that fails."
        if diagnostic.is_guess and self.files_with_modules >= _FILES_OF_A_LIBRARY:
            return "None of the checked files was seen to use it in a way that fails."
        return None


def _optimized_attributes(text: str) -> frozenset[str]:
    if "ptim" not in text:
        return frozenset()
    lines = "\n".join(_code_lines(text, _GIVES_TO_AN_OPTIMIZER))
    taken = _TAKES_AN_ATTRIBUTE.findall(text) if _OPTIMIZER_CLASS.search(text) else []
    return frozenset(_ATTRIBUTE_AS_AN_ITEM.findall(lines) + taken)


def _sets_default(tree: ast.AST) -> bool:
    """By a call, and not by a message or a docstring that quotes one."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    setters = (call for call in calls if last_part(ast.unparse(call.func)).startswith("set_default_"))
    return any(_SETS_DEFAULT.search(ast.unparse(call)) for call in setters)


def _reach_of_default(file: File) -> Path:
    """The code that runs with the default device that `file` sets. A class speaks only for its folder."""
    path = Path(file.source.name)
    if "test" in path.name:
        return path
    classes = (node for node in file.tree.body if isinstance(node, ast.ClassDef))
    in_class = any(map(_sets_default, classes))
    return file.folder if in_class else file.roots[0]


def _code_lines(text: str, pattern: re.Pattern[str]) -> list[str]:
    """The lines in which `pattern` is found, but for comments and examples in docstrings."""
    starts = {text.rfind("\n", 0, match.start()) + 1 for match in pattern.finditer(text)}
    lines = (text[start : start + _MAX_LINE].partition("\n")[0] for start in starts)
    return [line for line in lines if not line.lstrip().startswith(("#", ">>>", "..."))]
