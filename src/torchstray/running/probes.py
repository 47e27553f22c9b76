"""Decides which statements of a file touch tensors, models or devices, and puts a probe before each."""

import ast
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from torchstray.compat.rewriting import first_free_index

PROBE = "__torchstray_ran__"
"""The global that a probe calls with its key."""

_METHODS = frozenset(
    """to cuda cpu half bfloat16 type_as numpy item detach backward zero_grad eval train generate parameters
    named_parameters buffers state_dict load_state_dict save_pretrained from_pretrained save_state load_state
    save_checkpoint save_model register_buffer unsqueeze permute masked_fill softmax argmax topk
    copy_ mul_ add_ lerp_""".split()  # noqa: SIM905 - A list would take a line for each.
)
_NAMES = re.compile(r"(^|_)(device|model|net|criterion|logits|tensor)s?$")
_COMPILERS = re.compile(r"jit|numba|vectorize|cython|triton|kernel|overload")
"""Decorators that compile a function's bytecode or source, so that a probe would break it or never fire."""
_NOT_FOR_THIS_RUN = re.compile(r"is_available\(|__name__ ==|is_scripting\(|is_tracing\(")
_NEVER = ""
"""The key of no probe."""
_LONGEST_TITLE = 70

_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class ProbedBlock:
    """The lines from one probe to the end of the block that holds it."""

    key: str
    after: str | None
    """The probe that has to fire first. If that one never did, its block covers this one."""
    line: int
    end_line: int
    title: str


def insert_probes(tree: ast.Module, file: str) -> list[ProbedBlock]:
    """Change `tree` in place, and give the blocks that are worth listing if they never run."""
    prober = _Prober(tree, file)
    prober.probe_body(tree.body, None, in_model=False)
    return prober.blocks


class _Prober:
    def __init__(self, tree: ast.Module, file: str) -> None:
        self.blocks: list[ProbedBlock] = []
        self._file = file
        self._torch_names = set(_imported_from_torch(tree))
        self._hashed = hashed_functions(tree)

    def probe_body(self, body: list[ast.stmt], after: str | None, in_model: bool) -> None:
        end_line = body[-1].end_lineno if body else 0
        for statement in list(body):
            if isinstance(statement, _Function | ast.ClassDef):
                self._probe_definition(statement, after, in_model)
            elif self._touches(statement, in_model):
                after = self._add_block(after, statement.lineno, end_line, _first_line(statement))
                body.insert(body.index(statement), _probe(after, statement))
                self._probe_branches(statement, after, in_model)

    def _probe_definition(self, node: _Function | ast.ClassDef, after: str | None, in_model: bool) -> None:
        if is_compiled(node) or node.name in self._hashed:
            return
        if not isinstance(node, ast.ClassDef):
            in_model = in_model or any(self._is_cue(each, False) for each in ast.walk(node.args))
            self._probe_block(node.body, after, in_model, f"def {node.name}", node.lineno)
            return
        members = [each for each in node.body if isinstance(each, _Function | ast.ClassDef)]
        is_model = any(each.name == "forward" for each in members) or any(
            ast.unparse(base).endswith("Module") for base in node.bases
        )
        if is_model and self._touches(node, True):  # A model that is never built is one block.
            after = self._add_block(after, node.lineno, node.end_lineno, f"class {node.name}")
        for member in members:
            self._probe_definition(member, after, is_model)
        for member in members:
            if is_model and after and isinstance(member, _Function) and not is_compiled(member):
                member.body.insert(first_free_index(member.body), _probe(after, member.body[0]))

    def _probe_branches(
        self, statement: ast.stmt, after: str, in_model: bool, is_listed: bool = True
    ) -> None:
        header = _first_line(statement)
        is_listed = is_listed and not (isinstance(statement, ast.If) and _NOT_FOR_THIS_RUN.search(header))
        for title, body in _branches(statement, header):
            if isinstance(statement, ast.If) and _is_elif(statement, body):
                self._probe_branches(body[0], after, in_model, is_listed)
            else:
                self._probe_block(body, after if is_listed else _NEVER, in_model, title, body[0].lineno)

    def _probe_block(
        self, body: list[ast.stmt], after: str | None, in_model: bool, title: str, line: int
    ) -> None:
        if any(self._touches(statement, in_model) for statement in body):
            key = self._add_block(after, line, body[-1].end_lineno, title)
            first = body[0]
            self.probe_body(body, key, in_model)
            body.insert(first_free_index(body), _probe(key, first))

    def _add_block(self, after: str | None, line: int, end_line: int | None, title: str) -> str:
        key = f"{self._file}:{line}:{len(self.blocks)}"
        short = textwrap.shorten(title, _LONGEST_TITLE, placeholder=" ...")
        self.blocks.append(ProbedBlock(key, after, line, end_line or line, short))
        return key

    def _touches(self, node: ast.AST, in_model: bool) -> bool:
        """A message or an error that only mentions a tensor does not count."""
        if isinstance(node, ast.Raise | ast.JoinedStr):
            return False
        return self._is_cue(node, in_model) or any(
            self._touches(child, in_model) for child in ast.iter_child_nodes(node)
        )

    def _is_cue(self, node: ast.AST, in_model: bool) -> bool:
        match node:
            case ast.Name(name) if name in self._torch_names:
                return True
            case ast.Name(name) | ast.Attribute(_, name) | ast.arg(name) | ast.keyword(str(name)):
                return bool(_NAMES.search(name))
            case ast.Call(ast.Attribute(owner, name)):
                return name in _METHODS or (in_model and isinstance(owner, ast.Name) and owner.id == "self")
            case ast.BinOp(op=op) | ast.AugAssign(op=op):
                return in_model or isinstance(op, ast.MatMult)
        return False


def _branches(statement: ast.stmt, header: str) -> Iterator[tuple[str, list[ast.stmt]]]:
    titles = {"body": header, "orelse": f"else of {header}", "finalbody": "finally"}
    for field, title in titles.items():
        if body := getattr(statement, field, None):
            yield title, body
    for clause in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield _first_line(clause), clause.body


def is_compiled(node: _Function | ast.ClassDef) -> bool:
    return any(_COMPILERS.search(ast.unparse(decorator)) for decorator in node.decorator_list)


def hashed_functions(tree: ast.Module) -> set[str]:
    """Those that the file gives to a `map` or `filter`, and those that they name.

    The library `datasets` finds its cached results by their bytecode, and would compute them all again.
    """
    functions = {each.name: each for each in ast.walk(tree) if isinstance(each, _Function)}
    pending: list[ast.AST] = [
        argument
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") in ("map", "filter")
        for argument in (*call.args[:1], *(each for each in call.keywords if each.arg == "function"))
    ]
    found: set[str] = set()
    for node in pending:
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and each.id in functions}
        pending += (functions[name] for name in names - found)
        found |= names
    return found


def _is_elif(statement: ast.If, body: list[ast.stmt]) -> bool:
    return body is statement.orelse and len(body) == 1 and isinstance(body[0], ast.If)


def _first_line(node: ast.AST) -> str:
    """The code of a simple statement, or the header of a compound one."""
    blocks: dict[str, list[ast.AST]] = {
        name: [] for name in ("body", "orelse", "finalbody", "handlers", "cases")
    }
    header = type(node)(**{field: blocks.get(field, value) for field, value in ast.iter_fields(node)})
    return ast.unparse(ast.copy_location(header, node)).strip().removesuffix(":")


def _probe(key: str, before: ast.stmt) -> ast.stmt:
    call = ast.Expr(ast.Call(ast.Name(PROBE, ast.Load()), [ast.Constant(key)], []))
    call.lineno = call.end_lineno = before.lineno
    call.col_offset = call.end_col_offset = before.col_offset
    return call


def _imported_from_torch(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if (getattr(node, "module", None) or alias.name).startswith("torch"):
                    yield alias.asname or alias.name.partition(".")[0]
