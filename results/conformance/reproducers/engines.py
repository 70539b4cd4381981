"""The defects of vLLM's, SGLang's and FlashInfer's fused kernels.

    python engines.py 'vllm_store(33)' [SOURCES]

Needs an NVIDIA GPU, and the library or the folder of its sources. rope-bench only builds and loads the
kernels. Prints what the call returns; ../README.md lists the calls and their results. It makes one call,
because some end the process.
"""

import math
import sys

import torch

from rope_backends._adapters._sglang_modules import ANGLES, ROPE, Modules
from rope_backends._adapters._vllm_operators import Operators

torch.set_default_device("cuda")
torch.manual_seed(0)
zero, one = torch.zeros(1, dtype=torch.int64), torch.ones(1)
SOURCES = sys.argv[2] if len(sys.argv) > 2 else ""


def vllm(name):
    operators = Operators(SOURCES)
    print(operators.version())
    return operators.get(name)


def sglang(file, function, flags=()):
    modules = Modules(SOURCES)
    print(modules.version(file))
    return modules.get(file, {"run": function}, flags).run


def signs(*shape):  # a norm leaves them as they are
    return torch.randn(shape).sign().bfloat16()


def table(width):  # one row, for an angle of 1
    return torch.tensor([[math.cos(1), math.sin(1)]]).repeat_interleave(width // 2, 1)


def error(got, x, width):
    (u, v), (c, s) = x.flatten()[:width].float().chunk(2), table(2)[0]
    return (got.flatten()[:width].float() - torch.cat([u * c - v * s, u * s + v * c])).abs().max()


def vllm_rope(tokens):
    vllm("rotary_embedding")(zero[:tokens], signs(tokens, 1, 64), None, 64, table(64), True, 0, False)


def vllm_mla(tokens):
    q, k, at = signs(tokens, 1, 64), signs(tokens, 64), zero[:tokens]
    vllm("concat_and_cache_mla_rope_fused")(
        at, q, k, k, table(64).to(q), True, at, signs(1, 1, 128), "auto", one
    )
    return -one  # the next launch


def vllm_store(heads):
    k, k_cache, v_cache = signs(1, heads, 128), 0 * signs(1, heads, 16, 1, 8), signs(1, heads, 128, 1)
    vllm("reshape_and_cache")(k, k, k_cache, v_cache, zero, "auto", one, one, False)
    return k_cache.count_nonzero() / 128


def vllm_norm(width, tokens=1):
    qkv, w = (x := signs(tokens, 3 * 128)).clone(), signs(128).abs()
    vllm("fused_qk_norm_rope")(qkv, 1, 1, 1, 128, 0.0, w, w, table(width), True, zero[:tokens], -1)
    return error(qkv, x, width) if tokens else -one


def sglang_store(slot, tokens=1):
    (q, k, v), caches, at = signs(3, tokens, 1, 64), 0 * signs(2, 2, 64), zero[:tokens]
    kernel = sglang(ROPE, "FusedRopeKernel<true, 64, PDL, bf16_t>::run_fused")
    kernel(q, k, v, *caches[:, 1:], table(64), at, at + slot)
    return caches[:, 0].count_nonzero()  # the rows before the caches


def sglang_norm(qkv, width):
    x, w, at = qkv[:1].clone(), signs(64).abs(), torch.ones(len(qkv), dtype=torch.int32)
    flags = "--use_fast_math", "-DJIT_HEAD_DIM=64", "-DJIT_INTERLEAVE=0", "-DJIT_YARN=0"
    kernel = sglang(ANGLES, "fused_qk_norm_rope", flags)
    kernel(qkv, w, w, at, 1, 1, 1, 64, 0.0, 1.0, 1, 1.0, 0.0, 0.0, 1.0, width)
    return error(qkv, x, width) if len(qkv) else -one


def sglang_large(tokens):
    memory = torch.ones(2**31 + tokens * 192, dtype=torch.bfloat16)
    sglang_norm(memory[2**31 :].view(tokens, 192), 64)
    return (memory[: 2**20] != 1).sum()  # long before qkv


def flashinfer_fp8(width, tokens=1):
    import flashinfer

    q, at = signs(tokens, 1, width), zero[:tokens]
    got = flashinfer.rope.rope_quantize_fp8(q, q, None, None, table(width).repeat(2, 1), at)[0]
    return error(got, q, width) if tokens else -one


def flashinfer_append(rest, tokens=1):  # heads of 64 rotated channels, and the rest
    import flashinfer

    q, at = signs(2, 1, 64 + rest)[:tokens], zero[:tokens].int()
    caches = torch.zeros(2, 1, 2, 1, 64 + rest).to(torch.float8_e4m3fn)
    pieces, pages = (q[..., :64], q[..., :64], q[..., 64:], q[..., 64:], q), (zero, torch.arange(2), at, at)
    flashinfer.rope.rope_quantize_fp8_append_paged_kv_cache(
        *pieces, table(64), at, [*caches], *pages, page_size=2
    )
    return caches[0, 0, 1].float().count_nonzero()  # the next slot


print(eval(sys.argv[1]))
