"""NVIDIA's libdevice in NumPy.

Each function is computed in float64 and rounded, so the fast_* ones are more exact here than on a GPU.
Triton's own declarations still check the argument types.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from triton.language.extra.cuda import libdevice as gpu_libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from rope_bench._errors import Unsupported
from rope_bench._interpreter.patching import replace
from rope_bench._interpreter.rounding import Array, multiply_add


def _sinpi(x: Array) -> Any:
    whole = np.rint(x)
    return np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2))


def _cospi(x: Array) -> Any:
    whole = np.rint(x)
    return np.sin(np.pi * (0.5 - np.abs(x - whole))) * (1 - 2 * (whole % 2))


def _round_half_away(x: Array) -> Any:
    whole = np.trunc(x)
    return whole + np.copysign(np.abs(x - whole) >= 0.5, x)


def _remainder(x: Array, y: Array) -> Any:
    rest = np.fmod(x, 2 * y)  # Exact, and keeps the quotient's parity for ties.
    return rest - np.rint(rest / y) * y


_NAMED_AS_IN_NUMPY = (
    "sin cos tan sinh cosh tanh asin acos atan atan2 exp exp2 expm1 log log2 log10 log1p pow sqrt cbrt hypot "
    "floor ceil trunc rint fmod fabs abs copysign isnan isinf signbit"
)
# Keyed by symbol, less "__nv_", "fast_" and the letter that gives the precision.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _NAMED_AS_IN_NUMPY.split()},
    "sinpi": _sinpi,
    "cospi": _cospi,
    "round": _round_half_away,
    "remainder": _remainder,
    "powi": np.power,
    "exp10": lambda x: 10.0**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ldexp": np.ldexp,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "finite": np.isfinite,
    "isfinite": np.isfinite,
    "llabs": np.abs,
    "llrint": np.rint,
    "nearbyint": np.rint,
    "fdivide": np.divide,
    "add_rn": np.add,
    "sub_rn": np.subtract,
    "mul_rn": np.multiply,
    "div_rn": np.divide,
    "rcp_rn": np.reciprocal,
    "sqrt_rn": np.sqrt,
    "float2int_rn": np.rint,
    "float2int_rz": np.trunc,
    "float2int_rd": np.floor,
    "float2int_ru": np.ceil,
    **dict.fromkeys(["double2float_rn", "int2float_rn", "int2double_rn", "ll2float_rn"], np.positive),
}
_FMA_SYMBOLS = ("fma", "fmaf", "fma_rn", "fmaf_rn")


def install() -> None:
    replace(InterpreterBuilder, "create_extern_elementwise", _call_symbol)
    replace(InterpreterBuilder, "create_inline_asm", lambda *_: _refuse("inline assembly"))


def resolve(function: Any) -> Any:
    """NVIDIA's declaration for one of the empty ones in extra.libdevice; any other function as it is."""
    if function.__module__ != "triton.language.extra.libdevice":
        return function
    return getattr(gpu_libdevice, function.__name__, None) or _refuse(f"libdevice.{function.__name__}")


def _refuse(what: str) -> NoReturn:
    raise Unsupported(f"Triton's interpreter cannot run {what}")


def _call_symbol(builder: Any, library: str, path: str, symbol: str, args: Any, to: Any, pure: bool) -> Any:
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    values = [arg.data for arg in args]
    if name in _FMA_SYMBOLS:
        result = multiply_add(*values)
    else:
        spellings = [name, name[:-1]] if name.endswith(("f", "d")) else [name]
        if name.startswith(("f", "d")) and name.endswith("_rn"):
            spellings.append(name[1:])
        function = next((_FUNCTIONS[s] for s in spellings if s in _FUNCTIONS), None)
        if function is None:
            _refuse(f"the external function {symbol}")
        result = function(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in values))
    return TensorHandle(result.astype(interpreter._get_np_dtype(to.scalar)), to.scalar)
