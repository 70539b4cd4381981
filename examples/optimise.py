"""Try several versions of a kernel, and keep the fastest that is right: python examples/optimise.py

The first attempt starts a process that imports torch. Later ones reuse it, and still get fresh workers.
"""

import time

import torch

import rope_bench

WORKLOAD = "dtype=float32 batch=1 seq=512 heads=8 head_dim=64"


def plain(x, cos, sin):
    seq, pairs = x.shape[1], cos.shape[1]
    c, s = cos[:seq, None].float(), sin[:seq, None].float()
    u, v, rest = x[..., :pairs].float(), x[..., pairs : 2 * pairs].float(), x[..., 2 * pairs :]
    return torch.cat([(u * c - v * s).to(x.dtype), (u * s + v * c).to(x.dtype), rest], dim=-1)


def without_the_copy(x, cos, sin):
    """Quick, but wrong when only part of a head rotates."""
    return _rotated_into(torch.empty_like(x, dtype=torch.float32), x, cos, sin)


def fewer_temporaries(x, cos, sin):
    out, width = torch.empty_like(x, dtype=torch.float32), 2 * cos.shape[1]
    out[..., width:] = x[..., width:]
    return _rotated_into(out, x, cos, sin)


def _rotated_into(out, x, cos, sin):
    seq, pairs = x.shape[1], cos.shape[1]
    c, s = cos[:seq, None].float(), sin[:seq, None].float()
    u, v = x[..., :pairs], x[..., pairs : 2 * pairs]
    out[..., :pairs].copy_(u).mul_(c).addcmul_(v, s, value=-1)
    out[..., pairs : 2 * pairs].copy_(u).mul_(s).addcmul_(v, c)
    return out.to(x.dtype)


def fastest_right(versions):
    times = {}
    for version in versions:
        start = time.monotonic()
        brief = rope_bench.check(version, suite="smoke", workload=WORKLOAD, max_failures=3)
        (kernel,) = brief.kernels
        if brief.exit_status == 0:
            times[version] = kernel.times[0].time_us
            said = f"{times[version]:.0f} us"
        else:
            said = kernel.findings[0].summary if kernel.findings else kernel.summary
        print(f"{kernel.name} {kernel.status} in {time.monotonic() - start:.1f} s: {said}")
    return min(times, key=times.get)


if __name__ == "__main__":
    best = fastest_right([plain, without_the_copy, fewer_temporaries])
    print(f"The fastest is {best.__name__}. Before you ship it, run all the cases:")
    print(f"  rope-bench verify -b {__file__}:{best.__name__}")
