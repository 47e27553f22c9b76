"""Turning the words of a command line into a model and its inputs."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from torchstray.analysis.stack import raised_at
from torchstray.auditing import audit
from torchstray.auditing.trial_run import UnusableModelError
from torchstray.devices.simulation import Simulation
from torchstray.diagnose.findings import first_line, format_location
from torchstray.report.report import Report

_SHAPE = re.compile(
    r"(?:(?P<name>\w+)=)?[(\[]?(?P<shape>\d+(?:\s*[x,]\s*\d+)*),?[)\]]?(?::(?P<dtype>[\w.]+))?"
)


class UnusableTargetError(Exception):
    """The model or its inputs cannot be had."""


def audit_target(target: str, inputs: Sequence[str], device: str, dtype: str | None) -> Report:
    """The model is built on the simulated machine, since a constructor may well name the device."""
    cast = None if dtype is None else _dtype(dtype)
    if cast is not None and not cast.is_floating_point:
        raise UnusableTargetError(f"A model can be cast only to a floating-point dtype, not to {dtype}.")
    # Standard output is the report's.
    with redirect_stdout(sys.stderr), Simulation(device):
        model = _model(target)
        args, kwargs = _inputs(inputs, target.rpartition(":")[0]) if inputs else (None, None)
        try:
            return audit(model, args, kwargs, device=device, dtype=cast)
        except UnusableModelError as error:
            raise UnusableTargetError(str(error)) from None


def _model(target: str) -> nn.Module:
    found = _resolve(target)
    if callable(found) and not isinstance(found, nn.Module):
        with _users_code(f"Calling {target} with no arguments"):
            found = found()
    if not isinstance(found, nn.Module):
        raise UnusableTargetError(f"{target} gives {type(found).__name__}, which is not a torch.nn.Module.")
    return found


def _inputs(words: Sequence[str], home: str) -> tuple[Sequence[Any], Mapping[str, Any]]:
    shapes = [_SHAPE.fullmatch(word) for word in words]
    if all(shapes):
        tensors = [(shape["name"], _tensor(shape["shape"], shape["dtype"])) for shape in shapes if shape]
        return [tensor for name, tensor in tensors if not name], {
            name: tensor for name, tensor in tensors if name
        }
    word = words[shapes.index(None)]
    if len(words) > 1 or not word.rpartition(":")[2].replace(".", "_").isidentifier():
        raise UnusableTargetError(
            f"--input takes shapes such as 2x16:long, or one function alone, not {word!r}."
        )
    made = _resolve(word if ":" in word else f"{home}:{word}")
    with _users_code(f"Calling {word}"):
        made = made() if callable(made) else made
    if isinstance(made, Mapping):
        return (), made
    return (made if type(made) in (tuple, list) else (made,)), {}


def _tensor(shape: str, dtype: str | None) -> Tensor:
    """Integers are zeros, which are valid indices into anything. Masks are all true."""
    size, kind = [int(length) for length in re.split("[x,]", shape)], _dtype(dtype or "float32")
    if kind.is_floating_point or kind.is_complex:
        return torch.rand(size).to(kind)
    return torch.full(size, kind == torch.bool, dtype=kind)


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise UnusableTargetError(f"{name!r} is not a dtype. Try float32, bfloat16, long or bool.")
    return dtype


def _resolve(target: str) -> Any:
    home, _, name = target.rpartition(":")
    if not home or not name:
        raise UnusableTargetError(f"{target!r} is not of the form FILE_OR_MODULE:NAME, such as model.py:Net.")
    module = _load(home)
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise UnusableTargetError(f"{home} has no {name!r}.") from None


def _load(home: str) -> ModuleType:
    path = Path(home)
    if path.suffix != ".py":
        root, name = Path.cwd(), home
    elif path.is_file():
        root, name = _import_path(path.absolute())
    else:
        raise UnusableTargetError(f"There is no file {home}.")
    sys.path[:0] = [
        folder for folder in dict.fromkeys([str(root), str(Path.cwd())]) if folder not in sys.path
    ]
    with _users_code(f"Importing {home}"):
        if path.suffix != ".py" or "." in name.removesuffix(path.stem):
            return importlib.import_module(name)
        return _execute(path.absolute(), name)


def _import_path(file: Path) -> tuple[Path, str]:
    """A file inside a package is imported as a part of it, so that its relative imports work."""
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    return root, ".".join(file.relative_to(root).with_suffix("").parts)


def _execute(file: Path, name: str) -> ModuleType:
    """By location, since a loose file may have any name, even that of a module already imported."""
    if getattr(sys.modules.get(name), "__file__", None) == str(file):
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _users_code(activity: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        site = raised_at(error)
        place = f" at {format_location(site)}" if site and not site.file.startswith("<") else ""
        raise UnusableTargetError(
            f"{activity} failed{place}. {type(error).__name__}: {first_line(error)}"
        ) from None
