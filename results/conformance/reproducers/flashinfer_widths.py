"""FlashInfer 0.6.3 is wrong at some widths, and raises on empty input.

Needs flashinfer-python and an NVIDIA GPU. Prints each call's largest error, which is at most 0.002 where
FlashInfer is right, as in the first call. The last two calls raise.
"""

import math
from functools import partial

import flashinfer
import torch


def setup(d, r, tokens):
    q = torch.randn(tokens, 8, d, device="cuda").half()
    freq = 1e4 ** -(torch.arange(0, r, 2, device="cuda").double() / r)
    return q, q.clone(), torch.arange(tokens, device="cuda"), freq


def report(got, x, t, adjacent):
    r, want = 2 * t.shape[1], x.double()
    first, second = (slice(0, r, 2), slice(1, r, 2)) if adjacent else (slice(0, r // 2), slice(r // 2, r))
    u, v, c, s = want[..., first].clone(), want[..., second].clone(), t.cos()[:, None], t.sin()[:, None]
    want[..., first], want[..., second] = u * c - v * s, u * s + v * c
    error = (got.view(x.shape) - want).abs().nan_to_num(math.inf)
    largest = error.max().item() if error.numel() else 0
    print(f"max error {largest:.2g}, {int((error > 0.02).sum())} of {error.numel()} wrong")


def table(d, r, tokens=64, neox=True, inplace=False):
    q, k, pos, freq = setup(d, r, tokens)
    x, t = q.clone(), torch.arange(tokens + 2, device="cuda")[:, None] * freq
    args = pos, q.flatten(1), k.flatten(1), d, torch.cat([t.cos(), t.sin()], 1).float(), neox
    if inplace:
        flashinfer.apply_rope_with_cos_sin_cache_inplace(*args)
    report(q if inplace else flashinfer.apply_rope_with_cos_sin_cache(*args)[0], x, t[:tokens], not neox)


def angles(d, r, tokens=64, interleave=False):
    q, k, pos, freq = setup(d, r, tokens)
    report(flashinfer.apply_rope_pos_ids(q, k, pos, r, interleave)[0], q, pos[:, None] * freq, interleave)


def llama3(low, high):
    q, k, pos, freq = setup(128, 128, 2048)
    turns = 1024 * freq / math.tau
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns >= low).double()
    got = flashinfer.apply_llama31_rope_pos_ids(
        q, k, pos, None, False, 16.0, 1e4, float(low), float(high), 1024
    )[0]
    report(got, q, pos[:, None] * freq * (kept + (1 - kept) / 16), False)


for call in (
    partial(table, 128, 128),
    partial(table, 80, 80),
    partial(table, 48, 48),
    partial(table, 24, 24, neox=False),
    partial(table, 96, 96, tokens=8192, inplace=True),
    partial(angles, 64, 6, interleave=True),
    partial(angles, 512, 16),
    partial(llama3, 1, 1),
    partial(table, 128, 128, tokens=0),
    partial(angles, 128, 128, tokens=0),
):
    print(call.func.__name__, *call.args, call.keywords, end=": ")
    try:
        call()
    except Exception as error:
        print("raises:", error)
