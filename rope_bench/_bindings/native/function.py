"""A function of a shared library, made to look like a kernel in Python."""

import ctypes
import inspect
from collections.abc import Callable
from pathlib import Path

import torch

from rope_bench._bindings.native.arguments import c_argument
from rope_bench._bindings.native.signature import EXAMPLE, parse_signature
from rope_bench._devices.blame import own_code
from rope_bench._devices.choosing import GPU_CLASS
from rope_bench._errors import UsageError

_STREAM = "stream"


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
        converted, stream = {id(value): c_argument(value) for value in arguments.values()}, ctypes.c_void_p()
        parameters, function = self.declared.parameters, self._function
        ordered = [stream if name == _STREAM else converted[id(arguments[name])] for name in parameters]
        device = next(value.device for value in arguments.values() if isinstance(value, torch.Tensor))
        streamed, index = _STREAM in parameters and device.type != "cpu", device.index

        def call() -> None:
            if streamed:
                stream.value = GPU_CLASS.current_stream(index)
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
