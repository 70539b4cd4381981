"""`-b FILE:NAME` for a compiled kernel: a function of a shared library, made to look like one in Python."""

import ctypes
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from rope_bench._bindings.function import FunctionBackend
from rope_bench._bindings.native.building import library_of
from rope_bench._bindings.native.signature import EXAMPLE, parse_signature
from rope_bench._bindings.protocol import Profile
from rope_bench._bindings.source import native_source
from rope_bench._cases.case import Case
from rope_bench._devices.blame import own_code
from rope_bench._devices.choosing import device_named, torch_device
from rope_bench._errors import Unavailable, UsageError

_STREAM = "stream"
# DLDataTypeCode, by how the name of torch's dtype starts.
_TYPE_CODES = {"float8_e4m3fn": 10, "int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}


class NativeBackend(FunctionBackend):
    """It runs on the one kind of device that its code is for."""

    def __init__(self, file: Path, language: str, name: str, stated: Sequence[Case] = ()) -> None:
        if language == "cu":
            torch_device("cuda")  # raises if there is none to compile for
        self.library = library_of(file, language)
        function = NativeFunction(file, self.library.path, name)
        self._kind = function.declared.device or ("cuda" if language == "cu" else "cpu")
        super().__init__(function, function.declared, native_source(file), stated)

    def open(self, device: str | None) -> Profile:
        profile = super().open(device or self._kind)
        if self._kind not in (profile.tensors.partition(":")[0], device_named(profile.tensors).kind):
            raise Unavailable(f"it takes {self._kind} tensors, so it cannot run with --device {device}")
        return replace(profile, library=self.library.built_by)


class NativeFunction:
    def __init__(self, file: Path, library: Path, name: str) -> None:
        try:
            loaded = ctypes.CDLL(str(library))
        except OSError as error:
            raise UsageError(f"{file} did not load: {str(error).removeprefix(f'{library}: ')}") from None
        # Loading a library built with -ffast-math may flush the oracle's subnormal numbers too.
        torch.set_flush_denormal(False)
        try:
            self._function = loaded[name]
        except AttributeError:
            raise UsageError(f'{file} exports no function {name!r}; in C++ it needs extern "C"') from None
        text = _signature_text(file, loaded, name)
        try:
            self.declared = parse_signature(name, text)
        except UsageError as error:
            raise UsageError(f'{file}: {name}_signature is "{text}": {error}') from None
        self.__name__ = name
        supplied = [parameter for parameter in self.declared.parameters if parameter != _STREAM]
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(parameter, inspect.Parameter.KEYWORD_ONLY) for parameter in supplied]
        )

    def __call__(self, **arguments: object) -> None:
        self._rope_bench_bind(**arguments)()

    @own_code()
    def _rope_bench_bind(self, **arguments: object) -> Callable[[], None]:
        # By identity, so that `out == x` in an in-place case.
        converted, stream = {id(value): _c_argument(value) for value in arguments.values()}, ctypes.c_void_p()
        parameters, function = self.declared.parameters, self._function
        ordered = [stream if name == _STREAM else converted[id(arguments[name])] for name in parameters]
        device = next(value.device for value in arguments.values() if isinstance(value, torch.Tensor))
        streamed, current_stream = _STREAM in parameters, device_named(str(device)).current_stream

        def call() -> None:
            if streamed:
                stream.value = current_stream()
            if status := function(*ordered):
                raise RuntimeError(f"{self.__name__} returned {status}")

        return call


def _signature_text(file: Path, loaded: ctypes.CDLL, name: str) -> str:
    wanted = f'const char {name}_signature[] = "{EXAMPLE}";'
    try:
        start = ctypes.c_char.in_dll(loaded, f"{name}_signature")
    except ValueError:
        raise UsageError(
            f"{file} exports no {name}_signature, which names the parameters. Add one, as in\n  {wanted}\n"
            'In C++, start that line with extern "C", even inside an extern "C" block.'
        ) from None
    text = " ".join(ctypes.string_at(ctypes.addressof(start)).decode(errors="replace").split())
    if not (text and text.isascii() and text.isprintable()):
        raise UsageError(
            f"{file}: {name}_signature must be an array of ASCII text, not a pointer:\n  {wanted}"
        )
    return text


class _DLTensor(ctypes.Structure):
    """Not torch's own export, whose strides and offset differ from one release to the next."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _c_argument(value: object) -> object:
    match value:
        case torch.Tensor():
            return ctypes.byref(_described(value))
        case int():
            return ctypes.c_int64(value)
        case float():
            return ctypes.c_double(value)
        case tuple():
            return _integers(value)
        case None:
            return None
    raise TypeError(f"C has no type for a {type(value).__name__}")


def _described(tensor: torch.Tensor) -> _DLTensor:
    name = str(tensor.dtype).removeprefix("torch.")
    code = next(code for start, code in _TYPE_CODES.items() if name.startswith(start))
    dtype, layout = (code, 8 * tensor.element_size(), 1), map(_integers, (tensor.shape, tensor.stride()))
    described = _DLTensor(tensor.data_ptr(), *tensor.__dlpack_device__(), tensor.dim(), *dtype, *layout, 0)
    described.owner = tensor  # keeps the memory alive
    return described


def _integers(values: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(values))(*values)
