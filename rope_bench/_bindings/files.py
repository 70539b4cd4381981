"""The files that a kernel is made of, found without running any more of it, and with no torch."""

import ast
import contextlib
import glob
import hashlib
import importlib.util
import os.path
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from rope_bench._paths import is_file

# As a compiler's -x takes them. A library is compiled already.
LIBRARY = "so"
_BY_SUFFIX = {"c": "c", "cc": "c++", "cpp": "c++", "cxx": "c++", "cu": "cu", "so": LIBRARY}
# A run's header gives the versions of these.
LIBRARIES = {"torch", "triton", "numpy", "pyopencl", "rope_bench", "rope_reference", *sys.stdlib_module_names}
_HARNESS = Path(__file__).parent.parent
_NOT_OWN = (Path(os.__file__).parent, _HARNESS)
_SOURCE_NAME = re.compile(r"[^\n\0]+\.(py|c|cc|cpp|cxx|cu|cuh|h|hpp|inc|inl|cl|hip|metal|ptx|cubin|so)")
_INCLUDE = re.compile(r'#\s*include\s*["<]([^">\n\0]+)[">]')
_LONGEST_PATH = 255


def language_of(file: str) -> str | None:
    _, dot, suffix = re.sub(r"\.so(\.\d+)+$", ".so", file.lower()).rpartition(".")
    return _BY_SUFFIX.get(suffix) if dot else None


@dataclass(frozen=True)
class Version:
    digest: str  # holds no folder, so it is the same in every checkout
    files: Mapping[Path, str]  # each with the hash of its content

    def changed_file(self) -> Path | None:
        return next((file for file, digest in self.files.items() if file_digest(file) != digest), None)


def file_digest(file: Path) -> str:
    try:
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError:
        return ""


def is_own(file: Path) -> bool:
    """Whether it is a file that its user may edit, and not an installed one."""
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return not installed and not any(map(file.is_relative_to, _NOT_OWN))


def files_reached(starts: Iterable[Path]) -> list[Path]:
    """These files, and all that they import, include or name, also inside functions.

    The search ends at an installed file, unless that lies in the package of one of `starts`.
    """
    found = list(dict.fromkeys(file.resolve() for file in starts if is_file(file)))
    homes = [file.parent for file in found if file.with_name("__init__.py").exists()]
    given, known = len(found), set(found)
    for number, file in enumerate(found):
        if number < given or is_own(file) or any(map(file.is_relative_to, homes)):
            new = sorted({other.resolve() for other in _used_by(file) if is_file(other)} - known)
            found += new
            known.update(new)
    # A library beside its source may be built only when the kernel first runs.
    has_source = any(language_of(file.name) not in (None, LIBRARY) for file in found)
    return found[:given] + [file for file in found[given:] if not (has_source and _is_built(file))]


def _is_built(file: Path) -> bool:
    return language_of(file.name) == LIBRARY


def _used_by(file: Path) -> Iterator[Path]:
    if _is_built(file):
        return
    source, folders = file.read_bytes(), [file.parent]
    names = _INCLUDE.findall(source.decode(errors="replace"))
    if file.suffix.lower() == ".py":
        nodes = _nodes(source)
        yield from (found for name in imports_in(nodes) for found in module_files(name, file.parent))
        texts = {node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) is str}
        texts = {text for text in texts if len(text) <= _LONGEST_PATH}
        names += filter(_SOURCE_NAME.fullmatch, texts)
        if not names:
            return
        # A path is often joined from parts, as in `Path(__file__).parent / "csrc" / "rope.cu"`.
        for _ in range(2):
            inner = (folder / text.lstrip("/") for folder in folders for text in texts)
            folders = sorted({*folders, *(place.resolve() for place in inner if os.path.isdir(place))})  # noqa: PTH112
    for name in names:
        # Unlike pathlib's, this glob takes an absolute pattern, and never searches a whole tree.
        places = [f / match for f in folders for match in glob.glob(name, root_dir=f)]  # noqa: PTH207
        yield from places or [file.parent / name.lstrip("/"), Path(name)]


def _nodes(source: bytes) -> list[ast.AST]:
    """A file that does not parse is an error only if the kernel really imports it."""
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return list(ast.walk(ast.parse(source)))
    return []


def imports_in(nodes: Iterable[ast.AST]) -> set[str]:
    """Dotted names, of which the last part may be no module. A relative one starts with its dots."""
    names: set[str] = set()
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                names.update(alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                package = "." * level + (f"{module}." if module else "")
                names.update(package + alias.name for alias in aliases)
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                names.add(name)
    return names


def module_files(name: str, folder: Path) -> Iterator[Path]:
    """The files that `import name` would run for a file in `folder`: each package's, then the module's."""
    parts = name.lstrip(".").split(".")
    if level := len(name) - len(name.lstrip(".")):
        package = folder.joinpath(*[".."] * (level - 1))
        yield package / "__init__.py"
        spec = _in_folders(parts[0], [str(package)])
    elif parts[0] in LIBRARIES or not parts[0]:
        return
    else:
        spec = _top_level(parts[0]) or _in_folders(parts[0], [str(folder)])
    for part in [*parts[1:], ""]:
        if spec is None:
            return
        if spec.has_location and spec.origin:
            yield Path(spec.origin)
        spec = _in_folders(part, list(spec.submodule_search_locations or ()))


def _top_level(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except ValueError:  # it was imported without a spec, as `__main__` is
        return None


def _in_folders(name: str, folders: list[str]) -> ModuleSpec | None:
    if not name:
        return None
    spec = PathFinder.find_spec(name, folders)
    if spec and not spec.has_location:
        # A namespace package would work its folders out again from sys.path.
        spec.submodule_search_locations = [str(Path(folder, name)) for folder in folders]
    return spec
