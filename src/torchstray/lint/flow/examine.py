"""Where interpretation starts: each module class of a file, and the code around the classes."""

import ast
import re
from collections.abc import Iterator

from torchstray.lint.classes import Class, Member, decorators_of
from torchstray.lint.flow import calls, hierarchy, signatures, statements
from torchstray.lint.flow.contents import leaves
from torchstray.lint.flow.frame import Arguments, Frame, Run
from torchstray.lint.flow.joins import join
from torchstray.lint.flow.trace import Slot, Trace
from torchstray.lint.flow.values import (
    UNKNOWN,
    Const,
    Container,
    Data,
    Device,
    Function,
    Instance,
    Layer,
    Plain,
    Value,
)
from torchstray.lint.project import File, top_level
from torchstray.rules.names import FORWARD_PASSES

# Methods that are called before the model is moved, though not by its constructor.
_SETUP = re.compile(
    r"(?:^|_)(?:re)?init(?:iali[sz]e)?(?:_(?!hidden|state)|$)|reset_param|^__setstate"
    r"|^_?(?:build|setup|make|create|load|from)(?:_|$)|^(?:append|extend|insert)$"
)
# Code outside module classes matters only if it moves something, or builds an object of some class.
_MAY_MATTER = re.compile(
    r"\.to\(|\.cuda\(|[A-Z](?<!\w.)\w*+(?<!Error)(?<!Warning)\(|load_state_dict|to_empty|_hook\("
)
_ABOUT_TORCH = re.compile(r"torch|forward|nn\.|\.to\(|\.cuda\(")
_COLLATOR = re.compile(r"collate_fn=self\.(\w+)")
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef, ast.Import, ast.ImportFrom)


def trace_file(file: File) -> Trace:
    trace = Trace(file)
    if not _ABOUT_TORCH.search(file.source.text):
        return trace
    visited = _run_script(file, trace)
    for node in _definitions(file.tree.body, file):
        if not isinstance(node, ast.ClassDef):
            _run_function(Function(file, node), trace, visited)
        elif (cls := Class.of(file, node)).is_module:
            instance_of(cls, trace)
        else:
            for member in cls.own.values():
                if _ABOUT_TORCH.search(file.source.lines_of(member.node)) and isinstance(
                    member.node, ast.FunctionDef
                ):
                    _run_function(Function(file, member.node, cls, UNKNOWN), trace, visited)
    hierarchy.find_second_moves(trace)
    _examine_with_arguments(trace)
    for hook in list(trace.hooks):
        _enter(hook, Arguments(open=True), Run(trace, "hook", before_move=False))
    return trace


def _definitions(body: list[ast.stmt], file: File) -> Iterator[ast.ClassDef | ast.FunctionDef]:
    for node in top_level(body):
        if isinstance(node, ast.ClassDef):
            yield node
            yield from (inner for inner in _definitions(node.body, file) if isinstance(inner, ast.ClassDef))
        elif isinstance(node, ast.FunctionDef):
            yield node
            if "class " in file.source.lines_of(node):
                yield from (inner for inner in ast.walk(node) if isinstance(inner, ast.ClassDef))


def _run_script(file: File, trace: Trace) -> set[ast.AST]:
    run = Run(trace, "", before_move=True)
    body = [node for node in file.tree.body if not isinstance(node, _DEFINITIONS)]
    if any(_MAY_MATTER.search(file.source.lines_of(node)) for node in body):
        statements.execute(body, Frame(run, file, body[0]))
    return run.visited


def _run_function(function: Function, trace: Trace, visited: set[ast.AST]) -> None:
    node = function.node
    if node not in visited and _MAY_MATTER.search(function.file.source.lines_of(node)):
        visited |= _enter(function, Arguments(open=True), Run(trace, "", before_move=True))


def _enter(function: Function, arguments: Arguments, run: Run) -> set[ast.AST]:
    """Call a function from outside, and give the functions that this reached."""
    calls.call_function(function, arguments, Frame(run, function.file, function.file.tree.body[0]))
    return run.visited


def instance_of(cls: Class, trace: Trace) -> Instance:
    """An object of a module class that has been built and used, with arguments guessed from its signature."""
    if cls not in trace.instances:
        _examine(Instance(cls), Arguments(open=True), trace)
    return trace.instances[cls]


def _examine(instance: Instance, arguments: Arguments, trace: Trace) -> None:
    cls = instance.cls
    trace.instances[cls] = instance
    methods = {name: member for name, member in cls.members.items() if _is_method(member)}
    visited: set[ast.AST] = set()

    def enter(name: str, before_move: bool, given: Arguments) -> None:
        member = methods[name]
        if isinstance(member.node, ast.FunctionDef) and (
            member.node not in visited or name in FORWARD_PASSES
        ):
            function = Function(member.owner.file, member.node, member.owner, instance)
            visited.update(_enter(function, given, Run(trace, name, before_move)))

    if "__init__" in methods:
        enter("__init__", True, arguments)
    # A data loader calls its `collate_fn` with tensors on the CPU, wherever the model is.
    for name in _COLLATOR.findall(cls.file.source.lines_of(cls.node)):
        if name in methods:
            enter(name, True, Arguments(open=True))
    for name in sorted(methods, key=_order):
        if name != "__init__" and methods[name].owner is cls:
            enter(name, bool(_SETUP.search(name)), Arguments(open=True))
    # A base class is examined by itself. Its methods are run again only if they touch a suspect.
    if shared := [re.escape(slot.name) for slot in instance.slots.values() if _keeps_state(slot)]:
        mention = re.compile(rf"\.(?:{'|'.join(shared)})\b")
        for name in sorted(methods, key=_order):
            owner, node = methods[name].owner, methods[name].node
            if name != "__init__" and owner is not cls and mention.search(owner.file.source.lines_of(node)):
                enter(name, bool(_SETUP.search(name)), Arguments(open=True))
    instance.examined = True


def _is_method(member: Member) -> bool:
    node = member.node
    return isinstance(node, ast.FunctionDef) and not decorators_of(node) & {"staticmethod", "classmethod"}


def _order(name: str) -> int:
    """Callers before their helpers, so that a helper is seen with its real arguments."""
    return 0 if name in FORWARD_PASSES else 2 if name.startswith("_") or _SETUP.search(name) else 1


def _is_suspect(instance: Instance) -> bool:
    return any(map(_keeps_state, instance.slots.values()))


def _keeps_state(slot: Slot) -> bool:
    """Whether it keeps a tensor or a layer without registering it."""
    return any(_is_state(store.value) for store in slot.stores if not store.role)


def _is_state(value: Value) -> bool:
    return any(type(leaf) in (Layer, Instance) or getattr(leaf, "tensor", False) for leaf in leaves(value))


def _examine_with_arguments(trace: Trace) -> None:
    """Look again at each class for which the arguments that this file gives it may change the verdict."""
    done: set[Class] = set()
    while pending := [cls for cls in trace.constructions if cls not in done]:
        for cls in pending:
            done.add(cls)
            given = [arguments for _, arguments in trace.constructions[cls]]
            on_cpu = _devices_left_out(cls, trace)
            guessed = trace.instances.get(cls)
            strays = any(_is_loose(value) for arguments in given for value in arguments.values())
            strays |= any(len(each.positional) > len(_parameters_of(cls)) for each in given)
            if strays or on_cpu or (guessed and cls.file is trace.file and _depends_on_arguments(guessed)):
                instance = Instance(cls)
                merged = _merged(given, cls)
                merged.named.update(dict.fromkeys(on_cpu, Device(name="cpu")))
                _examine(instance, merged, trace)
                _keep_outside_uses(guessed, instance)


def _devices_left_out(cls: Class, trace: Trace) -> list[str]:
    """The device parameters that are the CPU by default, which a call omits for an object that moves."""
    constructor = cls.members.get("__init__")
    if constructor is None or not isinstance(constructor.node, ast.FunctionDef):
        return []
    names, defaults = _parameters_of(cls), constructor.node.args.defaults
    return [
        name
        for name, default in zip(reversed(names), reversed(defaults), strict=False)
        if signatures.is_device_name(name)
        and "'cpu'" in ast.unparse(default)
        and signatures.is_cpu_default(default)
        for layer, given in trace.constructions[cls]
        if (layer.moved or layer.registered) and not given.open
        if names.index(name) >= len(given.positional) and name not in given.named
    ]


def _is_loose(value: Value) -> bool:
    if type(value) is Data:
        return value.tensor
    if type(value) is Instance:
        return not value.cls.is_module and _is_suspect(value)
    return type(value) is not Layer and _is_state(value)


def _depends_on_arguments(instance: Instance) -> bool:
    return _is_suspect(instance) or any(
        use.value and use.value.tensor for slot in instance.slots.values() for use in slot.uses
    )


def _parameters_of(cls: Class) -> list[str]:
    constructor = cls.members.get("__init__")
    if constructor is None or not isinstance(constructor.node, ast.FunctionDef):
        return []
    return [each.arg for each in constructor.node.args.posonlyargs + constructor.node.args.args][1:]


def _merged(given: list[Arguments], cls: Class) -> Arguments:
    """One call that stands for all of them. What they leave out is guessed."""
    names = _parameters_of(cls)
    merged = Arguments(open=True)
    for arguments in given:
        for name, value in (*zip(names, arguments.positional, strict=False), *arguments.named.items()):
            if type(value) is Container:
                value = Container(value.kind, list(value.items), list(value.keys), value.exact)
            elif signatures.is_device_name(name):
                value = Device()
            elif type(value) is Const and isinstance(value.value, bool):
                value = Plain.NUMBER  # Other callers may choose otherwise.
            if value is not UNKNOWN:
                merged.named[name] = join(merged.named.get(name, value), value)
    longest = max((arguments.positional for arguments in given), key=len)
    merged.positional = longest if len(longest) > len(names) else []
    return merged


def _keep_outside_uses(guessed: Instance | None, instance: Instance) -> None:
    """What other classes did with the attributes of the first examination holds for the second."""
    for name, old in guessed.slots.items() if guessed else ():
        new: Slot | None = instance.slots.get(name)
        if new is not None:
            seen = {use.site for use in new.uses}
            new.uses += [
                use for use in old.uses if use.site not in seen and not _inside(use.site.node, instance.cls)
            ]
            new.readers |= old.readers
            new.stores += [store for store in old.stores if not store.entry]


def _inside(node: ast.expr | ast.stmt, cls: Class) -> bool:
    return cls.node.lineno <= node.lineno <= (cls.node.end_lineno or 0)
