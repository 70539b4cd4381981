"""Fused kernels: each declared form passes, one step sloppier fails, and the mistake is named."""

import pytest
import torch

import rope_bench
from rope_bench import kernel
from rope_bench._cases.planning import plan
from rope_bench._cases.resolve import resolve
from rope_bench._cases.scope import Scope
from rope_bench._cases.selection import select
from rope_bench._devices.choosing import device_named
from rope_bench._stages.operation import Operation

pytestmark = pytest.mark.filterwarnings("ignore:.*given up on")
FP8 = torch.float8_e4m3fn
ROUNDINGS = ("once", "after-weight", "each")


def normed(x, weight, eps, rounding="once", over=-1):
    y = x.float() * torch.rsqrt(x.float().square().mean(over, keepdim=True) + eps)
    y = (y.to(x.dtype) if rounding == "each" else y).float() * weight
    return y if rounding == "once" else y.to(x.dtype).float()


def turned(x, cos, sin):
    pairs, cos, sin = cos.shape[-1], cos.float(), sin.float()
    u, v, rest = x[..., :pairs].float(), x[..., pairs : 2 * pairs].float(), x[..., 2 * pairs :].float()
    return torch.cat([u * cos - v * sin, u * sin + v * cos, rest], -1)


def store(cache, rows, slots):
    real, words = slots >= 0, {1: torch.uint8, 2: torch.int16, 4: torch.int32}[cache.element_size()]
    place = slots[real] // cache.shape[1], slots[real] % cache.shape[1]
    cache.view(words)[place] = rows.to(cache.dtype).view(words)[real]


def with_a_norm(rounding, declared):
    @kernel(norm_rounding=declared, dtypes="bf16")
    def rope(q, k, cos, sin, q_weight, k_weight, eps):
        c, s = cos[: q.shape[1], None], sin[: q.shape[1], None]
        return [
            turned(normed(x, w, eps, rounding), c, s).to(x.dtype) for x, w in ((q, q_weight), (k, k_weight))
        ]

    return rope


@kernel(order="flat", norm_offset=1.0, padding="token")
def packed_like_gemma(
    qkv, heads, k_heads, head_dim, positions, cos_sin_cache, q_weight, k_weight, eps, k_cache, v_cache, slots
):
    q, k, v = qkv.unflatten(1, (heads + 2 * k_heads, head_dim)).split([heads, k_heads, k_heads], 1)
    factors = cos_sin_cache[positions][:, None].chunk(2, -1)
    for x, weight in ((q, q_weight), (k, k_weight)):
        x[slots >= 0] = turned(normed(x, weight.float() + 1, eps), *factors).to(x.dtype)[slots >= 0]
    store(k_cache, k, slots)
    store(v_cache, v, slots)


@kernel(order="thd", norm="token", scale="multiply")
def over_tokens_to_fp8(q, k, positions, cos, sin, q_weight, k_weight, eps, q_scale, k_scale):
    results = []
    for x, weight, scale in ((q, q_weight, q_scale), (k, k_weight, k_scale)):
        y = normed(x, weight.view(x.shape[1:]), eps, over=(1, 2))
        y = turned(y, cos[positions][:, None], sin[positions][:, None]).to(x.dtype)
        results.append((y.float() * scale).clamp(-448, 448).to(FP8))
    return results


@kernel(order="thd", inplace=True, padding="none", keys="cache")
def like_mla(q, k, v, positions, cos, sin, k_cache, v_cache, slots):
    factors = cos[positions][:, None], sin[positions][:, None]
    q.copy_(turned(q, *factors))
    store(k_cache, turned(k, *factors), slots)
    store(v_cache, v, slots)


def keys_alone_with_no_weight(q, k, positions, inv_freq, eps, k_cache, slots, k_scale):
    angles = positions[..., None, None].float() * inv_freq.float()
    q_out, k_out = (turned(normed(x, 1.0, eps), angles.cos(), angles.sin()) for x in (q, k))
    store(k_cache, (k_out * (1 / k_scale)).clamp(-448, 448).flatten(0, 1), slots)
    return q_out.to(q.dtype)


RIGHT = [packed_like_gemma, over_tokens_to_fp8, like_mla, keys_alone_with_no_weight, "fault:fused", "torch"]


@pytest.mark.parametrize("backend", RIGHT, ids=lambda backend: getattr(backend, "__name__", backend))
def test_a_right_chain_passes(quick_start, backend):
    rows = rope_bench.verify(backend, suite=["chains", "smoke"], device="cpu")
    assert rows[rows.status != "pass"].reason.tolist() == [] and len(rows) > 40


@pytest.mark.parametrize(("rounding", "declared"), [(a, b) for a in ROUNDINGS for b in ROUNDINGS])
def test_a_rounding_order_passes_from_its_own_declaration_on(quick_start, tmp_path, rounding, declared):
    (tmp_path / "suite.toml").write_text("[[grid]]\nk_heads = 2\nseq = 32\nhead_dim = 128")
    rows = rope_bench.verify(
        with_a_norm(rounding, declared), suite="suite.toml", device="cpu", out="run.jsonl"
    )
    sloppier = ROUNDINGS.index(rounding) > ROUNDINGS.index(declared)
    assert rows.status.tolist() == ["fail" if sloppier else "pass"]
    assert (f'it meets norm_rounding="{rounding}"' in rows.reason[0]) == sloppier
    assert (f'norm_rounding=\\"{rounding}\\")' in (tmp_path / "run.jsonl").read_text()) == sloppier


@pytest.mark.parametrize(
    ("fault", "case", "cause", "words"),
    [
        ("eps-outside-the-root", "", "norm", "eps is added outside the root"),
        ("keys-take-query-weight", "", "norm", "k is normed with q's weight"),
        ("values-take-key-scale", "", "scale", "v is divided by k's scale"),
        ("saturates-early", "fp8_range=saturating", "scale", "saturates at 240"),
        ("padding-wraps-round", "padding=store batch=1", "cache", "slot -1 to the last page"),
        ("values-rotated", "", "cache", "v is rotated"),
        ("fused-sine-flipped", "", "direction", "pairs turn the wrong way"),
    ],
)
def test_the_stage_and_the_mistake_are_named(cli, fault, case, cause, words):
    case = f"k_heads=2 positions=scattered norm=head fp8=kv store=kv {case}"
    ran = cli("verify", "-b", f"fault:{fault}", "--case", case, "--device", "cpu", "--out", "run.jsonl")
    rows = rope_bench.load_results("run.jsonl")
    assert (ran.status, rows.cause[0]) == (1, cause) and words in rows.reason[0] and words in ran.out


def test_a_value_that_is_halved_on_its_way_to_fp8_is_called_too_small(quick_start):
    @kernel(order="thd", norm="token", scale="multiply")
    def halves(q, k, positions, cos, sin, q_weight, k_weight, eps, q_scale, k_scale):
        return over_tokens_to_fp8(q, k, positions, cos, sin, q_weight, k_weight, eps, q_scale / 2, k_scale)

    rows = rope_bench.verify(halves, suite="chains", device="cpu", max_failures=3)
    assert rows.reason.str.contains("q is stored 2 times too small").any()


def test_a_slot_0_that_is_taken_for_padding_is_named(quick_start):
    @kernel(order="thd", inplace=True, keys="cache")
    def reserves_slot_0(q, k, v, positions, cos, sin, k_cache, v_cache, slots):
        like_mla(q, k, v, positions, cos, sin, k_cache, v_cache, slots.masked_fill(slots == 0, -1))

    rows = rope_bench.verify(reserves_slot_0, suite="chains", device="cpu", max_failures=8)
    reasons = rows[rows.status == "fail"].reason
    assert len(reasons) >= 8 and all("never stores the token whose slot is 0" in text for text in reasons)


def test_a_norm_that_gives_zeros_is_named(quick_start):
    def zeros(q, k, cos, sin, eps):
        return q * 0, k * 0

    rows = rope_bench.verify(zeros, suite="smoke", device="cpu", max_failures=1)
    assert rows.cause[0] == "norm"


def test_in_place_k_holds_its_result_or_what_it_held(quick_start):
    @kernel(order="thd", inplace=True, padding="none")
    def scratch(q, k, v, positions, cos, sin, k_cache, v_cache, slots):
        like_mla(q, k, v, positions, cos, sin, k_cache, v_cache, slots)
        k.zero_()

    rows = rope_bench.verify(scratch, suite="chains", device="cpu", max_failures=1)
    assert rows.cause[0] == "cache" and "neither its result" in rows.reason[0]


def test_a_chain_needs_each_input_read_once_and_each_result_written_once():
    case = {
        "dtype": "bfloat16",
        "batch": 1,
        "seq": 5,
        "heads": 4,
        "k_heads": 2,
        "head_dim": 64,
        "inplace": True,
    }
    operation = Operation(resolve(case | {"norm": "head", "fp8": "kv", "store": "kv"}), device_named("cpu"))
    q, k, tables, weights = 5 * 4 * 64, 5 * 2 * 64, 5 * 64 * 2, 2 * 64 * 2
    assert operation.needed_bytes() == 4 * q + 2 * (2 * k + k) + tables + weights + 5 * 8 + 2 * 4


def test_a_chain_is_timed_on_its_own_workloads(quick_start):
    rows = rope_bench.perf(
        like_mla, "torch", suite="fused", axes={"seq": 1, "batch": 4}, device="cpu", seconds=0.01
    )
    timed = rows[rows.time_us > 0].groupby("backend").grid.agg(list)
    assert (
        timed["like_mla"] == ["decode, rope + store", "decode, MLA, rope + store"]
        and len(timed["torch"]) == 7
    )


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda q, k, cos, sin, q_weight, eps: None, {}, "both q_weight and k_weight"),
        (lambda x, cos, sin, eps: None, {}, "takes q and k"),
        (lambda q, k, cos, sin, k_cache: None, {}, "k_cache and slots"),
        (lambda q, k, cos, sin, v_scale: None, {}, "goes with v_cache"),
        (lambda q, k, cos, sin, q_scale: None, {"inplace": True}, "cannot be left in place"),
    ],
)
def test_a_chain_that_cannot_work_is_refused(function, options, words):
    with pytest.raises(rope_bench.UsageError, match=words):
        rope_bench.as_backend(kernel(**options)(function))


@pytest.mark.parametrize(
    ("config", "norm"),
    [
        ({"model_type": "qwen3", "rms_norm_eps": 1e-5}, ("head", 1e-5, 0.0)),
        ({"model_type": "gemma3", "text_config": {"head_dim": 64}}, ("head", 1e-6, 1.0)),
        ({"model_type": "olmo2"}, ("token", 1e-5, 0.0)),
        ({"model_type": "glm4_moe", "head_dim": 64}, None),
        ({"model_type": "llama"}, None),
    ],
)
def test_a_model_brings_its_norm(config, norm):
    cases = plan(
        select("verify", model_sources=[config]).grids, Scope("cpu", {}, True, lambda _: None, ["norm"])
    )
    norms = {(case.norm, case.eps, case.norm_offset) for case, *_ in cases if case.norm != "none"}
    assert norms == ({norm} if norm else set())


def test_a_norms_inputs_are_finite_in_float16():
    sizes = {"batch": 4, "seq": 64, "heads": 11, "k_heads": 11, "head_dim": 64, "rotary_dim": 32}
    case = resolve({"dtype": "float16", "data": "asymmetric", "norm": "head", **sizes})
    operation = Operation(case, device_named("cpu"))
    assert all(operation.values(piece).isfinite().all() for name in "qk" for piece in operation.pieces(name))
