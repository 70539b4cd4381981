"""From a source file to a shared library, compiled once and cached."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from rope_bench._bindings.files import LIBRARY
from rope_bench._errors import Unavailable, UsageError

_DLPACK = Path(torch.__file__).parent / "include" / "ATen" / "dlpack.h"
_HEADER_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_OWN_ARCHITECTURE = ("-arch", "-gencode", "--gpu-architecture", "--generate-code")
_HOST = {"c": ("CC", "cc", "CFLAGS"), "c++": ("CXX", "c++", "CXXFLAGS")}


class Library(NamedTuple):
    path: Path
    digest: str  # of the user's files and flags, so the same wherever they are built
    files: tuple[Path, ...]
    built_by: str = ""


class Compiler(NamedTuple):
    command: list[str]  # with our own flags
    flags: list[str]  # the user's, which come later and so win
    linking: list[str]  # what follows the source file
    # The user's other flags: those in its own variable, and those that it reads by itself.
    implicit: list[str]


def library_of(file: Path, language: str) -> Library:
    if language == LIBRARY:
        return Library(file.absolute(), _digest([file]), (file.absolute(),))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rope-bench").absolute()
    try:
        cache.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="building-", dir=cache)
    except OSError as error:
        raise Unavailable(f"{cache}: {error.strerror}; set XDG_CACHE_HOME to a writable folder") from None
    with scratch:
        return _built(file, language, cache, Path(scratch.name))


def _built(file: Path, language: str, cache: Path, scratch: Path) -> Library:
    compiler = _compiler_for(language)
    (scratch / "dlpack").mkdir()
    shutil.copyfile(_DLPACK, scratch / "dlpack" / "dlpack.h")
    # As a system header it gives way to the user's own copy, and is left out of the list of headers.
    source = ["-isystem", str(scratch), "-x", language, str(file)]
    command = [*compiler.command, *compiler.flags, *source]
    flags = [*compiler.implicit, *compiler.flags, *compiler.linking]
    named = [*map(Path, [*_headers(file, compiler, source), *flags]), *_linked(flags)]
    inputs = [file, *filter(os.path.isfile, named)]
    digest, version = _digest(inputs, flags), _run(file, [*compiler.command, "--version"])
    # Machines may share a home folder.
    machine = platform.node() if "native" in str(flags) else platform.machine()
    library = cache / f"{_digest([_DLPACK], [digest, language, version, machine, *compiler.command])}.so"
    # The operating system releases the lock of a killed build, and only a whole library gets this name.
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            _run(file, [*command, "-shared", "-o", str(scratch / library.name), *compiler.linking])
            if _digest(inputs, flags) != digest:
                raise UsageError(f"{file} changed while it was compiled; run again")
            (scratch / library.name).replace(library)
    number = re.search(r"\d+\.\d+\.\d+", version)
    name = [Path(compiler.command[0]).name, *([number[0]] if number else [])]
    files = tuple(path.absolute() for path in inputs)
    return Library(library, digest, files, shlex.join([*name, *compiler.implicit, *compiler.flags]))


def _headers(file: Path, compiler: Compiler, source: Sequence[str]) -> list[str]:
    """The compiler lists no system header, so the folders that the user calls so are given as plain ones."""
    flags = [re.sub(r"^-(isystem|idirafter)", "-I", flag) for flag in compiler.flags]
    folders = os.pathsep.join(filter(None, map(os.environ.get, _HEADER_PATHS)))
    environment = {name: value for name, value in os.environ.items() if name not in _HEADER_PATHS}
    command = [*compiler.command, *flags, *source, "-MM"]
    return _prerequisites(_run(file, command, environment | {"CPATH": folders}))


def _linked(flags: Sequence[str]) -> list[Path]:
    """What -L and -l may name."""
    joined = re.sub(r"(?<=\0-[Ll])\0", "", "\0" + "\0".join(flags))
    folders, names = (re.findall(f"\0-{letter}([^\0]+)", joined) for letter in "Ll")
    return [Path(folder, f"lib{name}.{kind}") for folder in folders for name in names for kind in ("a", "so")]


def _run(file: Path, command: Sequence[str], environment: Mapping[str, str] | None = None) -> str:
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL, env=environment
    )
    if done.returncode:
        said = (done.stderr or done.stdout).rstrip() or f"{command[0]} exited with status {done.returncode}"
        raise UsageError(f"{file} did not compile:\n{said}")
    return done.stdout


def _prerequisites(rule: str) -> list[str]:
    """The names in a rule for make, without its escapes."""
    words = re.findall(r"(?:\\ |\S)+", rule.partition(":")[2])
    return [re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words]


def _digest(files: Sequence[Path], words: Sequence[str] = ()) -> str:
    contents = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    return hashlib.sha256(repr((contents, words)).encode()).hexdigest()[:16]


def _compiler_for(language: str) -> Compiler:
    """As the usual environment variables name it and its flags."""
    if language in _HOST:
        variable, default, flags = _HOST[language]
        command = [*_program(variable, default), "-O3", "-fPIC"]
        linking = ["-x", "none", *_words("LDFLAGS", "LDLIBS"), "-lm"]
        return Compiler(command, _words("CPPFLAGS", flags), linking, _words(variable)[1:])
    if torch.version.hip:
        raise Unavailable("a .cu file needs an NVIDIA GPU; build a .so with hipcc, and name that")
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    found = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc") or "nvcc"
    command = [*_program("CUDACXX", f"{home}/bin/nvcc" if home else found), "-O3", "-Xcompiler=-fPIC"]
    given = _words("CUDAFLAGS")
    implicit = _words("CUDACXX")[1:] + _words("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")
    if not any(flag.startswith(_OWN_ARCHITECTURE) for flag in given + implicit):
        cards = {torch.cuda.get_device_capability(n) for n in range(torch.cuda.device_count())}
        command += [f"-gencode=arch=compute_{a}{b},code=sm_{a}{b}" for a, b in sorted(cards)]
    return Compiler(command, given, [], implicit)


def _program(variable: str, default: str) -> list[str]:
    words = _words(variable) or [default]
    if not shutil.which(words[0]):
        raise Unavailable(f"the compiler {words[0]} was not found: install it, or name another in {variable}")
    return words


def _words(*variables: str) -> list[str]:
    try:
        return [word for name in variables for word in shlex.split(os.environ.get(name, ""))]
    except ValueError as error:
        raise UsageError(f"{' or '.join(variables)}: {error}") from None
