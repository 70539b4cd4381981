"""Checks bfloat16 against torch on first use, since its mend rests on private API."""

import torch
import triton
import triton.language as tl

from rope_bench._errors import Unsupported
from rope_bench._interpreter.state import state


def require_bfloat16() -> None:
    """Raise Unsupported unless bfloat16 works."""
    if not state.bfloat16_tested:
        state.bfloat16_tested = True
        counts = state.launches, state.stores
        state.bfloat16_fault = state.bfloat16_fault or _find_fault()
        state.launches, state.stores = counts
    if state.bfloat16_fault:
        raise Unsupported(
            f"bfloat16 is wrong in the interpreter of Triton {triton.__version__}: {state.bfloat16_fault}"
        )


def _probe(source: tl.tensor, out: tl.tensor) -> None:
    lane = tl.arange(0, 8)
    wide = tl.load(source + lane)
    x = wide.to(tl.bfloat16)
    tl.store(out + lane, wide)
    tl.store(out + 8 + lane, x * x + x)
    tl.store(out + 16 + lane, -x * 1.5)
    tl.store(out + 24 + lane, tl.where(x < -1.0, x, 2.0))
    tl.store(out + 32 + lane, tl.fma(x, x, x))


def _find_fault() -> str | None:
    values = [1.5, -1.3, 1 + 2**-8, 1 + 3 * 2**-8, -0.7, 1.999, 1e-39, 3.4e38]
    source = torch.tensor(values, dtype=torch.float32, device="cpu")
    x = source.bfloat16()
    expected = {
        "conversion": x,
        "arithmetic": x * x + x,
        "negation or a constant": -x * 1.5,
        "comparison": torch.where(x < -1.0, x, 2.0),
        "fma": (x.double() * x + x).bfloat16(),
    }
    out = x.new_zeros(len(expected), len(values))
    try:
        triton.jit(_probe)[(1,)](source, out)
    except Exception as error:
        return f"the self-test raised {error!r}"
    for (name, wanted), got in zip(expected.items(), out, strict=True):
        if not torch.equal(got, wanted):
            return f"{name} failed the self-test"
    return None
