"""The adapters of serving engines, on stand-ins that take the arguments of the real kernels."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import rope_bench
from rope_backends._adapters import _engines, flashinfer_fp8
from rope_backends._adapters._sglang_modules import Modules
from rope_backends._adapters._vllm_operators import _OPERATORS, MUSE, Operators
from rope_bench._bindings.loading import load_backend
from rope_bench._bindings.spec import parse_specs
from rope_bench._cases.case import element_count, stages_of
from rope_bench._cases.planning import plan
from rope_bench._cases.resolve import resolve
from rope_bench._cases.selection import select
from rope_bench._checks.subject import open_subject
from rope_bench._checks.trial import run_trial

ENGINE = {"dtype": "bfloat16", "source": "position-table", "table_dtype": "float32", "inplace": True}


def normed(x, eps, weight=1.0):
    return x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def turned(x, rows, neox, start=0, sign=1):
    cos, sin = rows.float()[:, None].chunk(2, -1)
    y, pairs = x.to(torch.float32, copy=True), cos.shape[-1]
    span = y[..., start : start + 2 * pairs]
    u, v = span.chunk(2, -1) if neox else (span[..., ::2], span[..., 1::2])
    u[:], v[:] = u * cos - v * sin * sign, u * sin * sign + v * cos
    return y


def cast(y, like, scale):
    return ((y.float() / scale).clamp(-448, 448) if like.element_size() == 1 else y).to(like.dtype)


def put(cache, slots, rows, scale=1.0):
    for slot, row in zip(slots.tolist(), cast(rows, cache, scale), strict=True):
        if slot >= 0:
            cache[divmod(slot, cache.shape[1])] = row


def dense_heads(x):
    return not x.numel() or x[0].is_contiguous()


def unpacked(qkv, heads, k_heads, width):
    assert qkv.is_contiguous()
    return qkv.unflatten(1, (heads + 2 * k_heads, width)).split([heads, k_heads, k_heads], 1)


class Vllm:
    def rotary_embedding(positions, q, k, head_size, table, neox, offset, inverse):
        for x in (q,) if k is None else (q, k):
            x.copy_(turned(x, table[positions], neox, offset, -1 if inverse else 1))

    def reshape_and_cache_flash(k, v, k_cache, v_cache, slots, kind, k_scale, v_scale):
        assert (kind == "fp8") == (k_cache.element_size() == 1)
        assert k_cache.stride()[:3] == v_cache.stride()[:3] and dense_heads(k) and dense_heads(v)
        whole_warp = k.shape[1] * k.shape[2] >= 32 or k.shape != v.shape
        assert whole_warp or k_cache.stride(2) == k.shape[2], "it would never end"
        put(k_cache, slots, k, k_scale), put(v_cache, slots, v, v_scale)

    def reshape_and_cache(k, v, k_cache, v_cache, slots, kind, k_scale, v_scale, interleaved):
        put(k_cache.permute(0, 3, 1, 2, 4), slots, k.unflatten(2, k_cache.shape[2::2]), k_scale)
        put(v_cache.permute(0, 3, 1, 2), slots, v, v_scale)

    def fused_qk_norm_rope(qkv, heads, k_heads, _, width, eps, q_weight, k_weight, table, neox, ids, forced):
        for x, weight in zip(unpacked(qkv, heads, k_heads, width), (q_weight, k_weight), strict=False):
            x.copy_(turned(normed(x, eps, weight), table[ids], neox))

    def fused_qknorm_rope_cache(q_out, k_out, v_out, qkv, q_weight, k_weight, cos, sin, ids, slots, *rest):
        k_cache, v_cache, width, heads, k_heads, _, eps, bias, _, q_scale, k_scale, v_scale = rest
        assert q_out.is_contiguous() and k_cache.stride() == v_cache.stride()
        (q, k, v), rows = unpacked(qkv, heads, k_heads, width), torch.cat([cos, sin], 1)[ids]
        q, k = (
            turned(normed(x, eps, w.float() + bias), rows, True) for x, w in ((q, q_weight), (k, k_weight))
        )
        q_out.copy_(cast(q.flatten(1), q_out, q_scale))
        put(k_cache, slots, k, k_scale), put(v_cache, slots, v, v_scale)

    def muse(
        qkv, ids, heads, k_heads, width, eps, table, _, slots, cache, page, kind, k_scale, v_scale, *rest
    ):
        q, k, v = unpacked(qkv, heads, k_heads, width)
        for x in (q, k):
            x.copy_(turned(normed(x, eps), table[ids], False))
        k_cache, v_cache = cache.transpose(1, 2).chunk(2, -1)
        put(k_cache, slots, k, k_scale), put(v_cache, slots, v, v_scale)

    def concat_and_cache_mla_rope_fused(ids, q, k, latent, table, neox, slots, cache, kind, scale):
        Vllm.rotary_embedding(ids, q, k[:, None], 0, table, neox, 0, False)
        put(cache, slots, torch.cat([latent, k], 1), scale)


def vllm_operator(_, name, head_dim=0):
    kinds = {"T": torch.Tensor, "O": torch.Tensor | None, "i": int, "f": float, "b": bool, "s": str}

    def call(*arguments):
        assert all(isinstance(x, kinds[kind]) for x, kind in zip(arguments, _OPERATORS[name][2], strict=True))
        getattr(Vllm, "muse" if name == MUSE else name)(*arguments)

    return call


def sglang_function(code):
    neox = code.startswith("FusedRopeKernel<1")

    def store(k, v, k_cache, v_cache, slots, *_):
        put(k_cache[:, None], slots, k.flatten(1)), put(v_cache[:, None], slots, v.flatten(1))

    def run(q, k, table, ids):
        assert q.shape[2] == table.shape[1] == int(code.split(", ")[1])
        Vllm.rotary_embedding(ids, q, k, 0, table, neox, 0, False)

    def run_fused(q, k, v, k_cache, v_cache, table, ids, slots):
        assert q.stride(1) == q.shape[2] and k_cache.stride() == v_cache.stride()
        run(q, k, table, ids), store(k, v, k_cache, v_cache, slots)

    def qk_norm_rope(q, k, q_out, q_weight, k_weight, table, ids, eps):
        for x, out, weight in ((q, q_out, q_weight), (k, k, k_weight)):
            assert dense_heads(x) and x.stride(0) >= x.shape[1] * x.shape[2]
            out.copy_(turned(normed(x, eps, weight), table[ids], True))

    def fused_qk_norm_rope(qkv, q_weight, k_weight, ids, heads, k_heads, _, width, eps, base, neox, *rest):
        angles = ids[:, None] * base ** -(torch.arange(0, rest[-1], 2).double() / rest[-1])
        turn = torch.cat([angles.cos(), angles.sin()], 1), neox, slice(None)
        Vllm.fused_qk_norm_rope(qkv, heads, k_heads, 0, width, eps, q_weight, k_weight, *turn, -1)

    return store if "Store" in code else locals()[re.sub("<.*>", "", code).split("::")[-1]]


def quantised(q_rope, k_rope, q_nope, k_nope, table, ids, is_neox, quant_scale_q, quant_scale_kv, **outs):
    turn = partial(turned, rows=table[ids], neox=is_neox)
    for name, y in {
        "q_rope": turn(q_rope),
        "k_rope": turn(k_rope),
        "q_nope": q_nope,
        "k_nope": k_nope,
    }.items():
        out = outs[f"{name}_out"]
        out.copy_(cast(y, out, 1 / (quant_scale_q if name[0] == "q" else quant_scale_kv)))


def appended(q_rope, k_rope, q_nope, k_nope, v, table, ids, caches, pages, ends, requests, places, **options):
    k_rope, k_nope = (x[:, None] if v is None else x for x in (k_rope, k_nope))
    outs = [torch.empty(x.shape, dtype=caches[0].dtype) for x in (k_rope, k_nope)]
    quantised(q_rope, k_rope, q_nope, k_nope, table, ids, **options, k_rope_out=outs[0], k_nope_out=outs[1])
    page, k_rope, k_nope = options["page_size"], *(x.float() for x in outs)
    slots = pages[ends[requests] + places // page] * page + places % page
    if v is None:
        put(caches[0], slots, k_nope[:, 0]), put(caches[1], slots, k_rope[:, 0])
    else:
        put(caches[0], slots, torch.cat([k_rope, k_nope], 2))
        put(caches[1], slots, v, 1 / options["quant_scale_kv"])


def opened(backend):
    return open_subject(load_backend(parse_specs([backend])[0]), "cpu", None, None)


@pytest.fixture
def stand_ins(monkeypatch):
    def sglang_module(_, file, functions, flags=()):
        return SimpleNamespace(**{name: sglang_function(code) for name, code in functions.items()})

    rope = SimpleNamespace(rope_quantize_fp8=quantised, rope_quantize_fp8_append_paged_kv_cache=appended)
    monkeypatch.setattr(_engines, "nvidia_gpu", lambda _: "cpu")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    flashinfer = SimpleNamespace(rope=rope, __version__="0.6.3")
    monkeypatch.setattr(flashinfer_fp8, "load_flashinfer", lambda _: (flashinfer, "stand-in"))
    for source, get in ((Operators, vllm_operator), (Modules, sglang_module)):
        monkeypatch.setattr(source, "version", lambda *_: "stand-in")
        monkeypatch.setattr(source, "get", get)
    return flashinfer


@pytest.mark.parametrize(
    ("backend", "chains"),
    [
        ("vllm", {"", "store", "fp8 store"}),
        ("vllm-split", {"store", "fp8 store"}),
        ("vllm-norm", {"norm", "norm store", "norm fp8 store"}),
        ("vllm-all-in-one", {"norm store", "norm fp8 store"}),
        ("vllm-muse", {"norm store", "norm fp8 store"}),
        ("vllm-mla", {"store", "fp8 store"}),
        ("sglang", {"", "store"}),
        ("sglang-norm", {"norm", "norm store"}),
        ("sglang-angles", {"norm", "norm store"}),
        ("flashinfer-fp8", {"fp8"}),
        ("flashinfer-append", {"fp8 store"}),
    ],
)
def test_an_engine_is_called_as_its_source_says(stand_ins, backend, chains):
    subject = opened(backend)
    by_chain = {}
    for case, _, unsupported, _ in plan(select("verify", ["standard"]).grids, subject.scope):
        if not unsupported and element_count(case) < 2**14:
            by_chain.setdefault(" ".join(s.name for s in stages_of(case) if s.name != "rotation"), []).append(
                case
            )
    assert set(by_chain) == chains
    cases = [case for own in by_chain.values() for case in own[:: 1 + len(own) // 15]]
    assert {case: found for case in cases if (found := run_trial(subject, case, False).symptoms)} == {}


def test_a_lone_token_gets_a_stride_that_holds_its_row(stand_ins):
    shape = {"batch": 1, "seq": 1, "heads": 3, "k_heads": 2, "head_dim": 64, "layout": "heads-first"}
    case = resolve(shape | ENGINE | {"norm": "head", "inplace": False})
    assert run_trial(opened("sglang-norm"), case, False).symptoms == {}


@pytest.mark.parametrize(("head_dim", "declined"), [(30, True), (32, False)])
def test_a_store_that_would_hang_the_gpu_is_declined(stand_ins, head_dim, declined):
    case = resolve(ENGINE | {"k_heads": 1, "head_dim": head_dim, "store": "kv", "cache_layout": "padded"})
    assert ("never returns" in (opened("vllm").scope.why_unsupported(case) or "")) == declined


@pytest.mark.parametrize(("version", "declined"), [("0.6.3", True), ("0.7.8", False)])
def test_flashinfer_gets_unaligned_widths_once_it_has_a_path_for_them(stand_ins, version, declined):
    stand_ins.__version__ = version
    settings = {"k_heads": 1, "head_dim": 24, "fp8": "qk", "scale": "multiply", "inplace": False}
    reason = opened("flashinfer-fp8").scope.why_unsupported(resolve(ENGINE | settings))
    assert "does not check" in reason if declined else not reason


def test_a_flashinfer_that_takes_other_arguments_is_unavailable(stand_ins):
    stand_ins.rope.rope_quantize_fp8 = lambda q, k: None
    with pytest.raises(rope_bench.Unavailable, match="does not fit this version's rope_quantize_fp8"):
        opened("flashinfer-fp8")


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_a_folder_without_the_sources_is_refused(backend, tmp_path):
    with pytest.raises(rope_bench.UsageError, match=r"no \S+\.cuh? there"):
        load_backend(parse_specs([f"{backend}:{tmp_path}"])[0])
