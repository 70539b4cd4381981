"""A method compiled anew from its own source, with some of its calls sent through objects of ours."""

import ast
import copy
import inspect
import linecache
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any, TypeAlias

from rope_backends._patching.pending import METHODS, joined, settled

Place: TypeAlias = tuple[int, int, int | None, int | None]  # of a call in its file
_PREFIX = "_rope_backends_"
# Within these, a put-off norm could run under another mode of autograd, or be changed in place.
_CLOSED = (ast.With, ast.FunctionDef, ast.Lambda, ast.ClassDef, ast.AugAssign, ast.NamedExpr)


def _place(node: ast.expr) -> Place:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def calls_in(method: Any) -> dict[Place, bool]:
    """Those that could be a rotation or a norm, and whether each can only call one `def` within the method.

    There are none if we cannot rewrite the method.
    """
    if not _can_be_rewrapped(method) or (source := _source(inspect.unwrap(method).__code__)) is None:
        return {}
    inner = _inner_functions(source[0])
    calls = (call for line in source[0].body for call in _own_calls(line))
    return {_place(call): isinstance(call.func, ast.Name) and call.func.id in inner for call in calls}


def _inner_functions(definition: ast.FunctionDef) -> set[str]:
    """The names that nothing binds but one `def` with no decorator."""
    bound = Counter(argument.arg for argument in ast.walk(definition.args) if isinstance(argument, ast.arg))
    plain = set()
    for node in (node for line in definition.body for node in ast.walk(line)):
        match node:
            case ast.FunctionDef(name=name):
                bound[name] += 1
                if not node.decorator_list:
                    plain.add(name)
            case ast.Name(id=name, ctx=ast.Store()) | ast.alias(asname=str(name)) | ast.alias(name=name):
                bound[name] += 1
    return {name for name in plain if bound[name] == 1}


def _own_calls(node: ast.AST) -> Iterator[ast.Call]:
    """Those with arguments, outside any inner function. super() looks into its caller's frame."""
    if isinstance(node, ast.FunctionDef | ast.Lambda | ast.ClassDef):
        return
    if isinstance(node, ast.Call) and node.args and getattr(node.func, "id", "") != "super":
        yield node
    for child in ast.iter_child_nodes(node):
        yield from _own_calls(child)


def rewritten(method: Any, hooks: Mapping[Place, Callable[..., Any]], norms: Collection[Place]) -> Any:
    """The call `f(x)` at each place becomes `hook(f, x)`. The method's decorators and globals stay.

    The hooks at the places in `norms` may return a Pending, and the others may be given one.
    """
    if (inner := getattr(method, "__wrapped__", None)) is not None:
        new = rewritten(inner, hooks, norms)
        cells = [CellType(new) if _holds(cell, inner) else cell for cell in method.__closure__]
        return _like(method, method.__code__, cells)
    source = _source(method.__code__)
    assert source is not None
    definition, imports = copy.deepcopy(source[0]), source[1]
    names = {place: f"{_PREFIX}{number}" for number, place in enumerate(hooks)}
    rewriter = _Rewriter(definition, names, norms)
    definition.body = [rewriter.visit(line) for line in definition.body]
    ours = {names[place]: hook for place, hook in hooks.items()}
    ours |= {f"{_PREFIX}settled": settled, f"{_PREFIX}joined": joined}
    code = _compiled(method.__code__, definition, imports, list(ours))
    known = dict(zip(method.__code__.co_freevars, method.__closure__ or (), strict=True))
    return _like(method, code, [CellType(ours[n]) if n in ours else known[n] for n in code.co_freevars])


def _like(function: Any, code: CodeType, cells: list[CellType]) -> Any:
    new = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, tuple(cells))
    for name in ("__kwdefaults__", "__annotations__", "__doc__", "__module__", "__qualname__"):
        setattr(new, name, getattr(function, name))
    vars(new).update(vars(function))
    return new


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value


def _can_be_rewrapped(method: Any) -> bool:
    if not inspect.isfunction(method):
        return False
    if (inner := getattr(method, "__wrapped__", None)) is None:
        return True
    return any(_holds(cell, inner) for cell in method.__closure__ or ()) and _can_be_rewrapped(inner)


@lru_cache(maxsize=4)
def _parsed(text: str) -> ast.Module:
    return ast.parse(text)


@cache
def _source(code: CodeType) -> tuple[ast.FunctionDef, list[ast.stmt]] | None:
    """Its definition and its file's imports, if they still compile to the code that was loaded."""
    try:
        module = _parsed("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return None
    imports: list[ast.stmt] = [
        node
        for line in module.body
        if not isinstance(line, ast.FunctionDef | ast.ClassDef)
        for node in ast.walk(line)
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    around = (line for line in module.body if code.co_firstlineno <= (line.end_lineno or 0))
    for node in ast.walk(next(around, ast.Pass())):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first == code.co_firstlineno and _meaning(_compiled(code, node, imports, [])) == _meaning(
                code
            ):
                return node, imports
    return None


def _meaning(code: CodeType) -> tuple[Any, ...]:
    constants = [_meaning(x) if isinstance(x, CodeType) else x for x in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants


def _compiled(code: CodeType, definition: ast.FunctionDef, imports: list[ast.stmt], added: list[str]) -> Any:
    """None of it is run. The scopes around it only give it its free variables, and its class's name."""
    free = ", ".join([*added, *(name for name in code.co_freevars if name != "__class__")])
    owner = ["_", *code.co_qualname.split(".")][-2].strip("<>")
    outer: Any = ast.parse(f"def outer({free}):\n class {owner}: pass").body[0]
    outer.body[0].body = [definition]
    found = compile(
        ast.fix_missing_locations(ast.Module([*imports, outer], [])),
        code.co_filename,
        "exec",
        dont_inherit=True,
    )
    for name in ("outer", owner, code.co_name):
        found = next(x for x in found.co_consts if isinstance(x, CodeType) and x.co_name == name)
    return found.replace(co_qualname=code.co_qualname)


class _Rewriter(ast.NodeTransformer):
    """A put-off norm may pass through variables, views and `torch.cat` to a hook. Any other use settles it.

    So the new method means what the old one did on every branch, even one that we never saw taken.
    """

    def __init__(
        self, definition: ast.FunctionDef, hooks: Mapping[Place, str], norms: Collection[Place]
    ) -> None:
        self._hooks, self._norms, self._variables = hooks, norms, set[str]()
        nodes: list[Any] = [node for line in definition.body for node in ast.walk(line)]
        barred = set(_names_that_stay_tensors(nodes))
        assigned = [(name, node.value) for node in nodes if (name := _assigned(node)) and name not in barred]
        while new := {name for name, value in assigned if self._may_be_pending(value)} - self._variables:
            self._variables |= new

    def _may_be_pending(self, node: ast.AST) -> bool:
        match node:
            case ast.Name(id=name, ctx=ast.Load()):
                return name in self._variables
            case ast.Call() if _place(node) in self._hooks:
                return _place(node) in self._norms
            case ast.Call(func=ast.Attribute(value=receiver, attr=method)) if method in METHODS:
                return self._may_be_pending(receiver)
            case ast.Call(
                func=ast.Attribute(value=ast.Name(id="torch"), attr="cat"),
                args=[ast.List(elts=parts) | ast.Tuple(elts=parts), *_],
                keywords=[] | [ast.keyword(arg="dim")],
            ):
                return any(map(self._may_be_pending, parts))
        return False

    def visit(self, node: Any) -> Any:
        if self._may_be_pending(node):
            return _call(f"{_PREFIX}settled", node, [self._unsettled(node)])
        if _assigned(node) in self._variables or (isinstance(node, ast.Attribute) and node.attr == "shape"):
            node.value = self._unsettled(node.value)
            return node
        if isinstance(node, ast.Call) and _place(node) in self._hooks:
            return self._hooked(node, self._unsettled)
        return self.generic_visit(node)

    def _unsettled(self, node: Any) -> Any:
        if not self._may_be_pending(node):
            return self.visit(node)
        if isinstance(node, ast.Name):
            return node
        if _place(node) in self._norms:
            return self._hooked(node, self.visit)
        keywords = [self.visit(keyword) for keyword in node.keywords]
        if node.func.attr == "cat":
            parts, *rest = node.args
            parts.elts = [self._unsettled(part) for part in parts.elts]
            return _call(f"{_PREFIX}joined", node, [node.func, parts, *map(self.visit, rest)], keywords)
        node.func.value = self._unsettled(node.func.value)
        node.args, node.keywords = [self.visit(argument) for argument in node.args], keywords
        return node

    def _hooked(self, node: ast.Call, rewrite: Callable[[Any], Any]) -> ast.Call:
        keywords = [ast.keyword(keyword.arg, rewrite(keyword.value)) for keyword in node.keywords]
        return _call(
            self._hooks[_place(node)], node, [self.visit(node.func), *map(rewrite, node.args)], keywords
        )


def _call(name: str, at: ast.AST, args: list[Any], keywords: list[Any] | None = None) -> ast.Call:
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), args, keywords or []), at)


def _assigned(node: ast.AST) -> str | None:
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def _names_that_stay_tensors(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from node.names
        elif isinstance(node, _CLOSED):
            yield from (inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name))
