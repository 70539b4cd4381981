"""A build of ggml, through ctypes. Only exported functions are used, so no struct's layout is assumed."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from rope_bench import Unavailable, Unsupported, UsageError

# An install prefix has the first three, and a CMake build of llama.cpp or ggml the next two.
_FOLDERS = (".", "lib", "lib64", "bin", "src", "build/bin", "build/src", "../lib")
_NAMES = ("libggml.so", "libggml.so.[0-9]", "libggml.dylib")


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
_ROPE = (_P, _P, _P, _P, _P, c_int, c_int, c_int, *[c_float] * 6)
_MULTI = (*_ROPE[:6], _P, *_ROPE[6:])
# Each function's result, and then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "commit": (c_char_p,),
    "init": (_P, InitParams),
    "free": (None, _P),
    "new_tensor_1d": (_P, _P, c_int, c_int64),
    "view_4d": (_P, _P, _P, *[c_int64] * 4, *[c_size_t] * 4),
    "cpy": (_P, _P, _P, _P),
    **{f"rope_ext{form}": _ROPE for form in ("", "_inplace", "_back")},
    **{f"rope_multi{form}": _MULTI for form in ("", "_inplace", "_back")},
    "rope_set_offset": (_P, _P, c_int),
    "rope_set_truncate": (_P, _P, c_bool),
    "new_graph_custom": (_P, _P, c_size_t, c_bool),
    "build_forward_expand": (None, _P, _P),
    "backend_load_all_from_path": (None, c_char_p),
    "backend_reg_by_name": (_P, c_char_p),
    "backend_reg_dev_get": (_P, _P, c_size_t),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_dev_count": (c_size_t,),
    "backend_dev_get": (_P, c_size_t),
    "backend_dev_name": (c_char_p, _P),
    "backend_dev_description": (c_char_p, _P),
    "backend_dev_type": (c_int, _P),
    "backend_dev_memory": (None, _P, _P, _P),
    "backend_dev_backend_reg": (_P, _P),
    "backend_dev_supports_op": (c_bool, _P, _P),
    "backend_dev_init": (_P, _P, c_char_p),
    "backend_dev_buffer_from_host_ptr": (_P, _P, _P, c_size_t, c_size_t),
    "backend_free": (None, _P),
    "backend_get_alignment": (c_size_t, _P),
    "backend_get_max_size": (c_size_t, _P),
    "backend_alloc_buffer": (_P, _P, c_size_t),
    "backend_buffer_get_base": (_P, _P),
    "backend_buffer_free": (None, _P),
    "backend_tensor_alloc": (c_int, _P, _P, _P),
    "backend_view_init": (c_int, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "backend_graph_compute_async": (c_int, _P, _P),
    "backend_synchronize": (None, _P),
}
_loaded: set[Path] = set()


def find_library(text: str) -> Path:
    """libggml itself or a library that links it, from a file, a folder or an install prefix."""
    if not (path := Path(text).expanduser().resolve()).exists():
        raise UsageError(f"{text}: no such file or folder")
    if path.is_file() and not path.name.startswith("libggml-"):
        return path
    root = path if path.is_dir() else path.parent
    for folder in _FOLDERS:
        if found := [file for name in _NAMES for file in (root / folder).glob(name)]:
            return found[0].resolve()
    raise UsageError(f"{text} holds no libggml; ggml must be built with -DBUILD_SHARED_LIBS=ON")


class Ggml:
    """Its attributes are ggml's functions, without their prefix."""

    def __init__(self, path: Path) -> None:
        # Builds share their libraries' names, so a second one would silently run the first one's code.
        if other := next(iter(_loaded - {path.parent}), None):
            raise Unavailable(f"this process holds the ggml in {other}; compare builds without --no-isolate")
        # A failed assertion would start a debugger, whose output buries the message.
        os.environ.setdefault("GGML_NO_BACKTRACE", "1")
        try:
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise Unavailable(f"{path.name} does not load: {error}") from None
        if not self.has("backend_dev_count"):
            raise UsageError(f"{path} is not ggml, or predates its device API")
        _loaded.add(path.parent)
        # Backends built as modules lie beside the library, in the prefix's bin, or where the build says.
        for folder in (bytes(path.parent), bytes(path.parent.parent / "bin"), None):
            self.backend_load_all_from_path(folder)
            if self.backend_dev_count():
                break

    def has(self, name: str) -> bool:
        return hasattr(self._library, f"ggml_{name}")

    def __getattr__(self, name: str) -> Any:
        if name not in _SIGNATURES:
            raise AttributeError(name)
        if not self.has(name):
            raise Unsupported(f"this build has no ggml_{name}")
        function = getattr(self._library, f"ggml_{name}")
        function.restype, *function.argtypes = _SIGNATURES[name]
        setattr(self, name, function)
        return function

    def extension(self, registry: int, name: str, *signature: Any) -> Any:
        """A function that only some backends have, or None."""
        address = self.backend_reg_get_proc_address(registry, f"ggml_backend_{name}".encode())
        return ctypes.CFUNCTYPE(*signature)(address) if address else None
