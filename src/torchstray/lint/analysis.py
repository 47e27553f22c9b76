"""From one file to its diagnostics."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec

from torchstray.lint.diagnostic import Diagnostic
from torchstray.lint.files.source import UnusableFileError
from torchstray.lint.files.workspace import Workspace
from torchstray.lint.flow.examine import trace_file
from torchstray.lint.project import Project
from torchstray.lint.project_facts import ProjectFacts
from torchstray.lint.rules.context import RuleContext
from torchstray.lint.strays import find_strays
from torchstray.rules import Rule

_DETECTORS = [f"torchstray.lint.rules.{rule.name.lower()}" for rule in Rule]
_RULES = [import_module(name) for name in _DETECTORS if find_spec(name)]
_MAX_HELD_CHARACTERS = 20_000_000
"""Past this much source the trees are dropped, so that memory does not grow with the project."""


@dataclass(frozen=True)
class Analysis:
    path: str
    diagnostics: tuple[Diagnostic, ...] = ()
    """They may blame other files: a base class, or a class that this file gives a tensor."""
    problem: str | None = None
    """Why the file, or a cell of it, could not be checked."""
    facts: ProjectFacts = field(default_factory=ProjectFacts)


class Analyser:
    """Analyses files one after another, keeping the trees of those that others import."""

    def __init__(self, workspace: Workspace) -> None:
        self._project = Project(workspace)

    def analyse(self, path: str) -> Analysis:
        if self._project.characters > _MAX_HELD_CHARACTERS:
            self._project.close()
            self._project = Project(self._project.workspace)
            gc.collect()
        analysis = _analyse(path, self._project)
        self._project.release(path)
        gc.collect(0)
        return analysis


@contextmanager
def without_automatic_collection() -> Iterator[None]:
    """A full collection walks every tree that is kept. `Analyser` collects only what is new."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _analyse(path: str, project: Project) -> Analysis:
    try:
        trace = trace_file(project.load(path))
        context = RuleContext(trace, find_strays(trace))
        diagnostics = tuple(each for rule in _RULES for each in rule.check(context))
        return Analysis(path, diagnostics, trace.file.source.problem, ProjectFacts.of_file(trace))
    except UnusableFileError as error:
        return Analysis(path, problem=str(error))
    except RecursionError:
        return Analysis(path, problem="it is nested too deeply to follow")
