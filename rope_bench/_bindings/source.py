"""What a kernel's source says: its integer constants, and its lines."""

import ast
import contextlib
import itertools
import linecache
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, MethodType

from rope_bench._bindings.files import imports_in, is_own, module_files
from rope_bench._bindings.reach import is_users, nested, within_reach
from rope_bench._cases.steering import Constants, Hint, hints_in

_MOST_CONSTANTS, _MOST_FILES = 48, 32
_SMALLEST, _LARGEST = 4, 2**31 - 1  # every grid has the sizes below
_C_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cl", ".h", ".hpp", ".cuh")
_LARGEST_FILE = 2**22
_ENTRIES = {"__call__", "forward", "setup_context", "backward", "prepare"}  # methods that others call
_ARITHMETIC = (ast.BinOp, ast.operator, ast.Constant, ast.Name, ast.Load)
_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_LOCAL_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)"', re.MULTILINE)
_INTEGER = r"(?<![\w.])(0[xX][0-9a-fA-F]{1,16}|\d[\d_']{0,24})[uUlL]{0,3}(?![\w.])"
_TERM = re.compile(rf"{_INTEGER}(?: ?(<<|\*\*?) ?{_INTEGER})?")
_BETWEEN_CLAUSES = re.compile(r"\b(?:and|or|if|elif|else)\b|&&|\|\||[;{}?\n]|(?<![=!<>])=(?=[^=\n]+[=<>])")


@dataclass(frozen=True)
class Source:
    constants: Constants = field(default_factory=dict)
    file: str = ""  # its own Python file
    # The lines of that file that a call of the kernel could run, each with the first line of its statement.
    lines: Mapping[int, int] = field(default_factory=dict)
    device_lines: Collection[int] = ()  # those among them that belong to a Triton kernel
    globals: Mapping[str, object] = field(default_factory=dict)  # those of that file which it names
    has_backward: bool = False  # it reaches a function of that name, as every autograd.Function has


def native_source(file: Path) -> Source:
    texts = list(_c_files(file, set()))
    return Source(_constants([number for text in texts for number in _integers(text)], texts))


def python_source(kernel: object) -> Source:
    """Of a function, a callable object or a Backend, and of all the code that it names in turn."""
    reach = within_reach(kernel)
    if not (codes := reach.codes):
        return Source()
    file, files = reach.file, list(dict.fromkeys(code.co_filename for code in codes))
    whole = _imported_in_a_call(codes)
    if any("ops" in code.co_names for code in codes):
        whole.insert(0, file)  # what torch.ops dispatches to has no name here, but is often in the same file
    beside = [other for name in files for other in _imported(name) if is_own(Path(other))]
    literals = {name: _module_literals(name) for name in dict.fromkeys([*files, *whole, *beside])}

    numbers = [n for code in codes for n in _literals(code.co_consts) if isinstance(n, int)]
    # A value that stands nowhere in the source, such as a count of cores, may differ from run to run.
    written = {literal for own in literals.values() for literal in own}
    numbers += (number for number in reach.integers if number in written)
    # Code in C is often handed to a compiler at import, out of any function's reach.
    strings = [(name, text) for name in (file, *whole) for text in literals[name] if isinstance(text, str)]
    in_c = [code for name, text in strings for code in _c_in(text, Path(name).parent)]
    numbers += (number for text in in_c for number in _integers(text))
    numbers += (literal for name in whole for literal in literals[name] if isinstance(literal, int))
    texts = [linecache.getline(code.co_filename, line) for code in codes for line in sorted(_lines_of(code))]
    texts += (line for line in linecache.getlines(file) if re.match(r"\w+ *(:[^=]*)?=", line))
    texts += (line for name in whole for line in linecache.getlines(name))

    compiled = reach.compiled or any("compile" in code.co_names for code in codes)
    own = [] if compiled else [code for code in _in_a_call(kernel, codes) if code.co_filename == file]
    starts = _statement_starts(file)
    # A function's first line runs when it is defined, and not when it is called.
    bodies = {code: _lines_of(code) - {code.co_firstlineno} for code in own}
    return Source(
        _constants(numbers, [*texts, *in_c]),
        file,
        {line: starts[line] for body in bodies.values() for line in body if line in starts},
        {line for code, body in bodies.items() if code in reach.in_triton for line in body},
        reach.globals,
        any(code.co_name == "backward" for code in codes),
    )


def _imported_in_a_call(codes: Sequence[CodeType]) -> list[str]:
    """These have not run yet, so they are read whole, and so are the user's files that they import."""
    files: list[str] = []
    for name in dict.fromkeys(code.co_filename for code in codes):
        files += _imported(name, {n for code in codes if code.co_filename == name for n in _lines_of(code)})
    for name in itertools.islice(files, _MOST_FILES):  # it grows meanwhile
        if is_own(Path(name)):
            files += (other for other in _imported(name) if other not in files and is_own(Path(other)))
    return list(dict.fromkeys(files))[:_MOST_FILES]


def _imported(file: str, lines: Collection[int] | None = None) -> list[str]:
    """The Python files that it imports; with `lines`, only there."""
    nodes = (n for n in ast.walk(_statements(file)) if lines is None or getattr(n, "lineno", 0) in lines)
    names = sorted(filter(is_users, imports_in(nodes)))
    found = (path.resolve() for name in names for path in module_files(name, Path(file).parent))
    return list(dict.fromkeys(str(path) for path in found if path.suffix == ".py"))


def _in_a_call(kernel: object, codes: Sequence[CodeType]) -> list[CodeType]:
    """Without the methods that no call names, such as those that set an object up."""
    own = [kernel.__name__] if isinstance(kernel, FunctionType | MethodType) else []
    names, kept = {*_ENTRIES, *own}, list[CodeType]()
    while more := [code for code in codes if code not in kept and _method_of(code) in {"", *names}]:
        kept += more
        names.update(name for code in more for name in code.co_names)
    return kept


def _method_of(code: CodeType) -> str:
    """The name of the method that it is, or lies in. Empty for a function."""
    return code.co_qualname.partition(".<locals>")[0].partition(".")[2].rpartition(".")[2]


def _statements(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # a notebook's cell need not be Python
        return ast.Module([], [])


def _computed(file: str) -> list[int]:
    """The values of the globals that are arithmetic on literals and on each other."""
    known: dict[str, object] = {}
    for node in _statements(file).body:
        if isinstance(node, ast.Assign) and all(
            isinstance(part, _ARITHMETIC) for part in ast.walk(node.value)
        ):
            with contextlib.suppress(NameError, TypeError, ValueError, ArithmeticError):
                value = eval(compile(ast.Expression(node.value), file, "eval"), {"__builtins__": {}}, known)
                known |= {target.id: value for target in node.targets if isinstance(target, ast.Name)}
    return [value for value in known.values() if type(value) is int]


def _constants(numbers: Iterable[int], texts: Iterable[str]) -> Constants:
    """If there are too many, those with a hint come first, and then those nearest to the kernel's entry."""
    found = {abs(n): set[Hint]() for n in numbers if _SMALLEST <= abs(n) <= _LARGEST}
    for clause in (clause for text in texts for clause in _BETWEEN_CLAUSES.split(text)):
        for number in found.keys() & set(_integers(clause)):
            found[number] |= hints_in(clause)
    kept = sorted(found, key=lambda number: not found[number])[:_MOST_CONSTANTS]
    return {number: found[number] for number in sorted(kept)}


def _integers(text: str) -> Iterator[int]:
    for first, operator, second in _TERM.findall(text):
        left, right = (
            int(re.sub("[_']", "", w) or "0", 16 if "x" in w.lower() else 10) for w in (first, second)
        )
        match operator:
            case "<<":
                yield left << min(right, 64)
            case "**":
                yield left ** min(right, 64)
            case _:
                yield left * right if operator else left


def _lines_of(code: CodeType) -> set[int]:
    return {line for _, _, line in code.co_lines() if line}


def _statement_starts(file: str) -> dict[int, int]:
    starts: dict[int, int] = {}
    # Outer statements come first, so each line ends up with its innermost.
    for node in ast.walk(_statements(file)):
        if isinstance(node, ast.stmt | ast.ExceptHandler):
            starts |= dict.fromkeys(range(node.lineno, (node.end_lineno or node.lineno) + 1), node.lineno)
    return starts


def _literals(constants: Iterable[object]) -> Iterator[int | str]:
    for constant in constants:
        if isinstance(constant, tuple):
            yield from _literals(constant)
        elif isinstance(constant, frozenset):
            yield from sorted(member for member in constant if type(member) is int)
        elif type(constant) is int or isinstance(constant, str):
            yield constant


def _module_literals(file: str) -> list[int | str]:
    """As the compiler leaves them, so that 1 << 16 is 65536."""
    try:
        module = compile("".join(linecache.getlines(file)), file, "exec", dont_inherit=True)
    except SyntaxError:  # a notebook's cell need not be Python
        return []
    return [*(literal for code in nested(module) for literal in _literals(code.co_consts)), *_computed(file)]


def _c_in(text: str, folder: Path) -> Iterator[str]:
    """A string may be code in C, or name a file of it."""
    if text.lower().endswith(_C_SUFFIXES):
        yield from _c_files(folder / text, set())
    elif all(mark in text for mark in "{;}"):
        yield _NOT_CODE.sub(" ", text)


def _c_files(path: Path, seen: set[Path]) -> Iterator[str]:
    """Its code, and that of the headers beside it, without comments and strings."""
    try:
        path = path.resolve()
        if path in seen or path.suffix.lower() not in _C_SUFFIXES or not path.is_file():
            return
        with path.open(encoding="utf-8", errors="replace") as file:
            text = file.read(_LARGEST_FILE)
    except (OSError, ValueError):
        return
    seen.add(path)
    yield _NOT_CODE.sub(" ", text)
    for header in _LOCAL_INCLUDE.findall(text):
        yield from _c_files(path.parent / header, seen)
