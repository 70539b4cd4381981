"""The tensors of a dump, from a file or from Python. A file is mapped, and never loaded whole."""

import math
import os
import pickle
import re
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from rope_bench._cases.spelling import axis_value
from rope_bench._errors import UsageError
from rope_bench._paths import is_file, typed_path

# Each call maps the file anew. Its pages leave the process's memory with the tensor.
Opener: TypeAlias = Callable[[], torch.Tensor]
_NAMES_LISTED = 12
_SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth")
_KINDS = "npy, npz, safetensors or torch.save"
_DAMAGE = (ValueError, EOFError, RuntimeError, SafetensorError, TokenError, zipfile.BadZipFile, zlib.error)
_ARCHIVES = (".gz", ".bz2", ".xz", ".zst", ".tar", ".tgz", ".7z", ".zip")


class Stored(NamedTuple):
    name: str
    open: Opener


class Raw(NamedTuple):
    """What a file of bare bytes holds. The dtype also says how to read 16-bit integers."""

    shape: Sequence[int] = ()
    dtype: str = ""


def file_and_key(source: str | os.PathLike[str]) -> tuple[Path, str]:
    """FILE or FILE:NAME, where both may hold a colon."""
    text = os.fspath(source)
    cuts = (len(text), *(colon.start() for colon in re.finditer(":", text)))
    cut = next((cut for cut in cuts if is_file(typed_path(text[:cut]))), len(text))
    return typed_path(text[:cut]), text[cut + 1 :]


def stored(source: Any, name: str, raw: Raw, cleanup: ExitStack) -> Stored:
    """`name` is for a tensor that is no file."""
    if not isinstance(source, str | os.PathLike):
        tensor = (
            source.detach() if isinstance(source, torch.Tensor) else _from_numpy(name, np.asarray(source))
        )
        return Stored(name, lambda: tensor)
    path, key = file_and_key(source)
    name = f"{path.name}:{key}" if key else path.name
    with _refusing(path):
        opener = _opener(path, key, raw, cleanup)
        opener()
    return Stored(name, opener)


def activations(source: Any, name: str, raw: Raw, cleanup: ExitStack) -> Stored:
    found = stored(source, name, raw, cleanup)
    tensor = found.open()
    if tensor.dtype in (torch.int16, torch.uint16) and raw.dtype and _dtype(raw).itemsize == 2:
        return Stored(found.name, lambda: found.open().view(_dtype(raw)))
    if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        advice = "; if these are the bits of bfloat16, give --dtype bfloat16" if tensor.itemsize == 2 else ""
        raise UsageError(f"{found.name} holds {tensor.dtype}, not floats of 16, 32 or 64 bits{advice}")
    if tensor.is_meta or tensor.layout is not torch.strided or not tensor.numel() or not tensor.ndim:
        raise UsageError(f"{found.name} holds no dense values: its shape is {list(tensor.shape)}")
    return found


def _dtype(raw: Raw) -> torch.dtype:
    found: torch.dtype = getattr(torch, axis_value("dtype", raw.dtype))
    return found


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}") from None
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} is damaged, or holds objects that only its own code could load; save plain tensors"
        ) from None
    except _DAMAGE as error:
        raise UsageError(f"{path} is cut off or damaged ({' '.join(str(error).split())})") from None


def _opener(path: Path, key: str, raw: Raw, cleanup: ExitStack) -> Opener:
    with path.open("rb") as file:
        start = file.read(16)
    if not start:
        raise UsageError(f"{path} is empty")
    if path.suffix.lower() in _ARCHIVES:
        raise UsageError(f"{path} is compressed or an archive: unpack it first")
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            if any(member.endswith("/data.pkl") for member in archive.namelist()):
                return partial(_from_torch, path, key, mmap=True)
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            return partial(_from_npy, path, archive.extract(members[_chosen(path, key, members)], folder))
    if start[4:9] == b"\0\0\0\0{" and not (raw.shape and path.suffix != ".safetensors"):
        return partial(_from_safetensors, path, key)
    if start.startswith(b"\x80\x02\x8a\x0a"):  # torch's format before 1.6, which cannot be mapped
        return cache(partial(_from_torch, path, key, mmap=False))
    is_npy = start.startswith(b"\x93NUMPY")
    if not is_npy and path.suffix.lower() in _SUFFIXES:
        raise UsageError(f"{path} is cut off or damaged: it does not start as a {path.suffix} file does")
    if key:
        raise UsageError(f"{path} holds no named tensors, so leave out :{key}")
    if is_npy:
        return partial(_from_npy, path, path)
    if raw.shape and raw.dtype:
        return partial(_from_bytes, path, raw)
    raise UsageError(f"{path} is no file of {_KINDS}; for the bare bytes of q or k, give --shape and --dtype")


def _chosen(path: Path, key: str, names: Any) -> str:
    names = list(names)
    if key in names or (not key and len(names) == 1):
        return key or str(names[0])
    if not names:
        raise UsageError(f"{path} holds no tensor")
    listed = ", ".join(names[:_NAMES_LISTED]) + (", …" if names[_NAMES_LISTED:] else "")
    problem = f"has no tensor {key!r}" if key else f"holds several tensors: name one, as in {path}:{names[0]}"
    raise UsageError(f"{path} {problem}. It has {listed}")


def _from_npy(path: Path, file: Path | str) -> torch.Tensor:
    try:
        return _from_numpy(str(path), np.load(file, mmap_mode="r"))
    except ValueError as error:
        if "Python objects" in str(error):
            raise UsageError(f"{path} holds Python objects, not an array of numbers") from None
        raise


def _from_numpy(name: str, array: np.ndarray[Any, Any]) -> torch.Tensor:
    # NumPy saves bfloat16 as two bytes of no type.
    if array.dtype in (np.dtype("V2"), np.dtype(ml_dtypes.bfloat16)):
        return _from_numpy(name, array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.kind not in "fiu" or array.itemsize > 8:
        raise UsageError(f"{name} holds {array.dtype}, not real numbers")
    if not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings(action="ignore"):  # it is read-only, and we only read it
        return torch.from_numpy(array)


def _from_safetensors(path: Path, key: str) -> torch.Tensor:
    with safe_open(path, framework="pt") as file:
        tensor: torch.Tensor = file.get_tensor(_chosen(path, key, file.keys()))
        return tensor


def _from_torch(path: Path, key: str, mmap: bool) -> torch.Tensor:
    tensors = dict(_tensors_in(torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)))
    return tensors[_chosen(path, key, tensors)].detach()


def _tensors_in(saved: object, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Nested ones have dotted names."""
    if isinstance(saved, torch.Tensor):
        yield name, saved
    elif isinstance(saved, Mapping | list | tuple):
        for key, member in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _tensors_in(member, f"{name}.{key}" if name else str(key))


def _from_bytes(path: Path, raw: Raw) -> torch.Tensor:
    size, dtype = path.stat().st_size, _dtype(raw)
    due = math.prod(raw.shape) * dtype.itemsize
    if min(raw.shape) < 1:
        raise UsageError(f"--shape must hold positive sizes, not {list(raw.shape)}")
    if size != due:
        why = "it is cut off, or the shape or dtype is wrong" if size < due else "the shape or dtype is wrong"
        raise UsageError(
            f"{path} has {size:,} bytes, but {list(raw.shape)} of {raw.dtype} takes {due:,}: {why}"
        )
    return _from_numpy(str(path), np.memmap(path, mode="r")).view(dtype).view(*raw.shape)
