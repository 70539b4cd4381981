"""A Triton kernel in which FAULT selects the one line that is wrong."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rope_bench import Backend, as_backend, kernel

_HEADS = 4


# The sizes and strides are not specialised on, which on a GPU would compile once for nearly every case.
@triton.jit(do_not_specialize=range(4, 17))  # type: ignore[untyped-decorator]
def _rotate(  # type: ignore[no-untyped-def]
    x, out, cos, sin, tokens, seq, heads, pairs, head_tiles,
    x_batch, x_seq, x_head, x_channel, out_batch, out_seq, out_head, out_channel,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, PAIRS: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    # One program turns a [TOKENS, HEADS, PAIRS] tile. Channel j pairs with channel j + pairs.
    program = tl.program_id(0) + tl.program_id(1) * head_tiles
    token = program // head_tiles * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    head = program % head_tiles * HEADS + tl.arange(0, HEADS)[None, :, None]
    pair = tl.arange(0, PAIRS)[None, None, :]
    if FAULT != "triton-token-offset-32":
        token = token.to(tl.int64)
    if FAULT != "triton-head-offset-32":
        head = head.to(tl.int64)
    if FAULT == "triton-channel-stride":
        x_channel = 1

    in_table = (token < tokens) & (pair < pairs)
    inside = in_table & (head < heads)
    if FAULT == "triton-head-tile":
        inside = in_table & (head < head_tiles * HEADS)
    if FAULT == "triton-padded-pairs":
        inside = (token < tokens) & (head < heads) & (pair < PAIRS)
    if FAULT == "triton-table-overread":
        in_table = (token < tokens) & (pair < PAIRS)

    if FAULT == "triton-waits":
        tl.extra.cuda.gdc_wait()
    c = tl.load(cos + token % seq * pairs + pair, in_table, 0).to(tl.float32)
    s = tl.load(sin + token % seq * pairs + pair, in_table, 0).to(tl.float32)
    source = x + token // seq * x_batch + token % seq * x_seq + head * x_head + pair * x_channel
    target = out + token // seq * out_batch + token % seq * out_seq + head * out_head + pair * out_channel
    u = tl.load(source, inside, 0).to(tl.float32)
    v = tl.load(source + pairs * x_channel, inside, 0).to(tl.float32)
    tl.store(target, u * c - v * s, inside)
    if FAULT == "triton-load-after-store":
        u = tl.load(source, inside, 0).to(tl.float32)
    tl.store(target + pairs * out_channel, u * s + v * c, inside)


def backend(fault: str | None) -> Backend:
    def rope(x: Tensor, out: Tensor, cos: Tensor, sin: Tensor) -> None:
        (batch, seq, heads, _), pairs = x.shape, cos.shape[1]
        if not x.numel():
            return
        if out is not x:
            out[..., 2 * pairs :] = x[..., 2 * pairs :]
        # The interpreter pays by the program, so it gets larger tiles.
        tokens = 8 if x.is_cuda else min(512, triton.next_power_of_2(batch * seq))
        token_tiles, head_tiles = triton.cdiv(batch * seq, tokens), triton.cdiv(heads, _HEADS)
        if fault == "triton-last-tile-dropped":
            head_tiles = max(1, heads // _HEADS)
        grid = (head_tiles, token_tiles) if fault == "triton-grid-axis" else (head_tiles * token_tiles,)
        _rotate[grid](
            *(x, out, cos, sin, batch * seq, seq, heads, pairs, head_tiles, *x.stride(), *out.stride()),
            *(tokens, _HEADS, triton.next_power_of_2(pairs), fault or ""),
            launch_pdl=fault in ("triton-waits", "triton-never-waits"),
        )

    def on_default_stream(x: Tensor, out: Tensor, cos: Tensor, sin: Tensor) -> None:
        with torch.cuda.stream(torch.cuda.default_stream(x.device)):
            rope(x, out, cos, sin)

    # The launch limit needs vast tensors, which bfloat16 halves.
    declared = kernel(
        dtypes=["bfloat16" if fault == "triton-grid-axis" else "float32"], assumes=["dense-tables"]
    )
    return as_backend(declared(on_default_stream if fault == "triton-default-stream" else rope))
