"""Rewrites a kernel's source so that Python's syntax means what it means to Triton's compiler.

Run as plain Python, `mask_a and mask_b` would be `mask_b`, and a loop counter would be an int that
has no `.to` and never wraps. File names and line numbers are kept for tracebacks.
"""

import ast
import functools
import inspect
from types import CellType, CodeType, FunctionType

from rope_bench._interpreter import language

# The closure variable through which rewritten code reaches `language`. The kernel's globals stay untouched.
_LANGUAGE = "__language__"


@functools.cache
def rewrite(function: FunctionType) -> FunctionType:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells[_LANGUAGE] = CellType(language)
    definition = _parse(function)
    definition.body = [_Rewriter().visit(statement) for statement in definition.body]
    _mark_statements(definition, function.__code__.co_filename)
    # An enclosing function, never run, makes the compiler treat these names as closure variables.
    module = ast.parse(f"def enclosing({', '.join(cells)}): pass")
    enclosing = module.body[0]
    assert isinstance(enclosing, ast.FunctionDef)
    enclosing.body = [definition]
    if definition.name not in cells:
        enclosing.body.insert(0, ast.Global([definition.name]))
    code = compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec")
    code = _inner_code(_inner_code(code, enclosing.name), definition.name)
    closure = tuple(cells[name] for name in code.co_freevars)
    rewritten = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    rewritten.__kwdefaults__ = function.__kwdefaults__
    return rewritten


def _parse(function: FunctionType) -> ast.FunctionDef:
    lines, first_line = inspect.getsourcelines(function)
    header = ["if True:\n"] if lines[0][0].isspace() else []
    tree = ast.increment_lineno(ast.parse("".join(header + lines)), first_line - 1 - len(header))
    return next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))


def _mark_statements(definition: ast.FunctionDef, file: str) -> None:
    """Each says when it runs. Python's own hook for that would make the interpreter three times as slow."""
    for node in list(ast.walk(definition)):
        for name in ("body", "orelse"):
            if isinstance(block := getattr(node, name, None), list):
                marked: list[ast.stmt] = []
                for step in block:
                    mark = _call("reached", step, ast.Constant(file), ast.Constant(step.lineno))
                    marked += [ast.Expr(mark), step]
                setattr(node, name, marked)


def _inner_code(code: CodeType, name: str) -> CodeType:
    return next(inner for inner in code.co_consts if isinstance(inner, CodeType) and inner.co_name == name)


def _call(name: str, place: ast.AST, *args: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(_LANGUAGE, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(args), []), place)


def _deferred(value: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
            node.value.elts = [_call("assigned", value, value) for value in node.value.elts]
        else:
            node.value = _call("assigned", node.value, node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if node.attr == "value" and isinstance(node.ctx, ast.Load):
            return _call("value_of", node, node.value)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        name = "conjunction" if isinstance(node.op, ast.And) else "disjunction"
        return _call(name, node, *map(_deferred, node.values))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _call("callee", node.func, node.func)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) == 1:
            return node
        links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        return _call("conjunction", node, *(_deferred(ast.Compare(a, [op], [b])) for a, op, b in links))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("negation", node, node.operand) if isinstance(node.op, ast.Not) else node
