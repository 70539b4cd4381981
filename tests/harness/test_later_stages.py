"""LayerNorm, computed scales and a norm's backward pass: right kernels pass, and mistakes are named."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rope_bench
import rope_reference
from rope_bench import kernel
from rope_reference._norm import Norm

pytestmark = pytest.mark.filterwarnings("ignore:.*given up on")
FP8 = torch.float8_e4m3fn


def turned(x, cos, sin):
    pairs = cos.shape[-1]
    c, s = (table[: x.shape[1], None].to(x.dtype) for table in (cos, sin))
    u, v, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    return torch.cat([u * c - v * s, u * s + v * c, rest], -1)


@kernel(centred=True, weight_dtype="float32", backward=True)
def torchs_layer_norm(q, k, cos, sin, q_weight, k_weight, q_bias, k_bias, eps):
    parts = (q, q_weight, q_bias), (k, k_weight, k_bias)
    return [turned(F.layer_norm(x.float(), w.shape, w, b, eps), cos, sin).to(x.dtype) for x, w, b in parts]


@kernel(norm="token", norm_place="after", norm_offset=1.0, backward=True)
def over_tokens_after(q, k, cos, sin, q_weight, k_weight, eps):
    def one(x, weight):
        y = turned(x.float(), cos, sin).flatten(2)
        return F.rms_norm(y, weight.shape, weight.float() + 1, eps).view(x.shape).to(x.dtype)

    return one(q, q_weight), one(k, k_weight)


@kernel(norm_rounding="each", arithmetic="native", backward=True)
def as_in_transformers(q, k, cos, sin, q_weight, k_weight, eps):
    def normed(x):
        return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)).to(x.dtype)

    return turned(q_weight * normed(q), cos, sin), turned(k_weight * normed(k), cos, sin)


@kernel(centred=True, norm_place="after", norm_rounding="after-weight", backward=True)
def in_two_launches(q, k, cos, sin, q_bias, k_bias, eps):
    def one(x, bias):
        y = turned(x.float(), cos, sin).to(x.dtype)
        return F.layer_norm(y.float(), bias.shape, None, bias.float(), eps).to(x.dtype)

    return one(q, q_bias), one(k, k_bias)


def backward_by_itself(
    q, k, q_input, k_input, q_out, k_out, cos, sin, q_weight, k_weight, eps, q_weight_grad, k_weight_grad
):
    for g, x, out, w, dw in (
        (q, q_input, q_out, q_weight, q_weight_grad),
        (k, k_input, k_out, k_weight, k_weight_grad),
    ):
        r = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
        normed, g = x.float() * r, turned(g.float(), cos, -sin)
        out.copy_(r * (g * w - normed * (g * w * normed).mean(-1, keepdim=True)))
        dw.copy_((g * normed).sum((0, 1, 2)))


def quantised(y):
    scales = y.abs().amax(-1, keepdim=True).clamp(min=1e-10) * (1 / 448)
    return (y * (1 / scales)).clamp(-448, 448).to(FP8), scales


def store(cache, rows, slots):
    words, real = torch.uint8 if cache.dtype == FP8 else cache.dtype, slots >= 0
    cache.view(words)[slots[real] // cache.shape[1], slots[real] % cache.shape[1]] = rows.view(words).flatten(
        0, 1
    )[real]


def scales_for_each_head(q, k, v, cos, sin, eps, k_cache, v_cache, slots, q_scales, k_scales, v_scales):
    q, k = (
        turned(F.rms_norm(x.float(), x.shape[-1:], None, eps), cos, sin).to(x.dtype).float() for x in (q, k)
    )
    for y, caches in ((k, (k_cache, k_scales)), (v.float(), (v_cache, v_scales))):
        for cache, rows in zip(caches, quantised(y), strict=True):
            store(cache, rows, slots)
    codes, q_scales[:] = quantised(q)
    return codes


@kernel(order="bhsd", scale="multiply")
def one_computed_and_one_given(q, k, cos, sin, q_scales, k_scale):
    q, k = (turned(x.float().transpose(1, 2), cos, sin).transpose(1, 2) for x in (q, k))
    codes, q_scales[:] = quantised(q)
    return codes, (k * k_scale).clamp(-448, 448).to(FP8)


BACKWARD = [torchs_layer_norm, over_tokens_after, as_in_transformers, in_two_launches, backward_by_itself]


@pytest.mark.parametrize("function", [*BACKWARD, scales_for_each_head, one_computed_and_one_given])
def test_a_right_kernel_passes(quick_start, function):
    rows = rope_bench.verify(function, suite=["chains", "smoke"], device="cpu")
    assert rows[rows.status != "pass"].reason.tolist() == [] and len(rows) > 20
    assert rows.backward.any() == (function in BACKWARD)


@pytest.mark.parametrize(
    ("fault", "case", "words"),
    [
        ("variance-unbiased", "", "by one less than the width"),
        ("mean-kept", "", "does not subtract the mean"),
        ("bias-before-the-weight", "", "the bias is added before the weight"),
        ("keys-take-query-bias", "", "k gets q's bias"),
        ("weights-narrowed", "dtype=bf16 table_dtype=float32", "float32 weights are rounded to bfloat16"),
        ("norm-comes-first", "", "the norm comes before the rotation"),
        ("sine-flipped-before-the-norm", "", "pairs turn the wrong way"),
        ("scales-not-rounded", "", "not rounded to a power of two"),
        ("scales-rounded-to-nearest", "", "to the nearest power of two"),
        ("peak-with-its-sign", "", "its largest value, not its largest size"),
        ("peak-of-the-whole-head", "head_dim=128", "one scale serves a whole head"),
        ("peak-with-no-floor", "", "has no floor"),
        ("reciprocals-stored", "", "it stores 1 ÷ scale"),
        ("paddings-scales-stored", "batch=1", "slot -1 to the last page of k_scales"),
        ("projection-left-out", "backward=true", "statistics for constants"),
        ("weight-applied-last", "backward=true", "applies the weight last"),
        ("weight-gradient-unrotated", "backward=true", "not yet turned back"),
        (
            "partial-sums-narrowed",
            "backward=true dtype=bf16 table_dtype=float32",
            "as if it were worked out in bfloat16",
        ),
        ("gradient-not-turned-back", "backward=true", "the backward pass must turn the other way"),
    ],
)
def test_the_mistake_is_named(quick_start, tmp_path, fault, case, words):
    axes = dict(setting.split("=") for setting in f"k_heads=2 positions=scattered {case}".split())
    (tmp_path / "one.toml").write_text("[[grid]]\nseq = 7")
    [row] = rope_bench.verify(f"fault:{fault}", suite="one.toml", axes=axes, device="cpu").itertuples()
    assert row.status == "fail" and words in row.reason


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda q, k, cos, sin, eps, q_bias: None, {}, "both q_bias and k_bias"),
        (lambda q, k, cos, sin, q_scale, q_scales: None, {}, "but not both"),
        (lambda q, k, cos, sin, q_scales: None, {"backward": True}, "has no gradient"),
        (lambda q, k, q_input, k_input, cos, sin, q_scale: None, {}, "has no gradient"),
        (lambda q, k, cos, sin, k_cache, slots: None, {"backward": True}, "has no gradient"),
        (
            lambda q, k, q_input, k_input, cos, sin, eps, q_weight, k_weight: None,
            {},
            "q_weight_grad goes with",
        ),
    ],
)
def test_a_chain_that_cannot_work_is_refused(function, options, words):
    with pytest.raises(rope_bench.UsageError, match=words):
        rope_bench.as_backend(kernel(**options)(function))


def layer_norm_with(mistake, **options):
    def one(x, cos, sin, weight, bias, eps):
        y = x.float() - x.float().mean(-1, keepdim=True)
        rows = y.flatten(2) if options.get("norm") == "token" else y
        rows = rows * torch.rsqrt(rows.var(-1, keepdim=True, correction=mistake == "unbiased") + eps)
        if mistake == "span-bias":
            bias = bias * (torch.arange(len(bias)) < 2 * cos.shape[-1])
        return turned((rows * weight + bias).view(x.shape), cos, sin).to(x.dtype)

    @kernel(centred=True, **options)
    def function(q, k, cos, sin, q_weight, k_weight, q_bias, k_bias, eps):
        return one(q, cos, sin, q_weight, q_bias, eps), one(k, cos, sin, k_weight, k_bias, eps)

    return function


@pytest.mark.parametrize(
    ("function", "case", "words"),
    [
        (layer_norm_with("unbiased"), "dtype=bfloat16 head_dim=256", "by one less than the width"),
        (layer_norm_with("span-bias"), "head_dim=16 rotary_dim=8", "outside the rotated span get no bias"),
        (layer_norm_with("head-means", norm="token"), "heads=3", "each head's own mean"),
    ],
)
def test_a_slight_or_local_mistake_is_not_called_rounding(quick_start, tmp_path, function, case, words):
    axes = dict(setting.split("=") for setting in case.split())
    (tmp_path / "one.toml").write_text("[[grid]]\nseq = 7")
    [row] = rope_bench.verify(function, suite="one.toml", axes=axes, device="cpu").itertuples()
    assert row.cause == "norm" and words in row.reason


def test_a_lost_magnitude_is_not_blamed_on_the_norm(quick_start, tmp_path):
    def forgetful(q, k, inv_freq, magnitude, q_weight, k_weight, eps):
        angles = torch.arange(q.shape[1])[:, None] * inv_freq
        parts = (q, q_weight), (k, k_weight)
        return [turned(F.rms_norm(x, w.shape, w, eps), angles.cos(), angles.sin()) for x, w in parts]

    (tmp_path / "one.toml").write_text('[[grid]]\nscaling = "yarn"\ndtype = "float32"')
    [row] = rope_bench.verify(forgetful, suite="one.toml", device="cpu").itertuples()
    assert row.cause == "magnitude"


def test_an_undeclared_group_is_offered(quick_start, tmp_path):
    def in_groups(q, k, cos, sin, q_scales, k_scales):
        results = []
        for x, scales in ((q, q_scales), (k, k_scales)):
            codes, found = quantised(turned(x.float(), cos, sin).unflatten(-1, (x.shape[-1] // 32, 32)))
            scales.copy_(found[..., 0])
            results.append(codes.flatten(-2))
        return results

    (tmp_path / "one.toml").write_text("[[grid]]\nhead_dim = 64")
    rope_bench.verify(in_groups, suite="one.toml", device="cpu", out="run.jsonl")
    assert "@rope_bench.kernel(group=32)" in (tmp_path / "run.jsonl").read_text()


def test_a_sum_over_copies_of_one_row_gets_the_worst_case():
    term, count = np.float32(-1.0483), 2**17
    in_turn = np.cumsum(np.full(count, term), dtype=np.float32)[-1]
    sums = [np.array(value) for value in (abs(float(term)) * count, 0.0, 0.0)]
    capped, whole = (
        Norm("head", 1e-6, dtype="float32").sum_error(np, count, *sums, x) for x in (True, False)
    )
    assert capped < abs(float(in_turn) - float(term) * count) < whole


def test_c_is_judged_on_scales_and_gradients(quick_start, tmp_path):
    (tmp_path / "k.c").write_text(
        """
        const char scales_signature[] = "q, k, q_out, k_out, cos, sin, q_scales; group = 16";
        const char back_signature[] = "q, k, q_input, k_input, cos, sin, eps; inplace = true";
        int scales() { return 0; }
        int back() { return 0; }
        """
    )
    rows = rope_bench.verify(
        [f"{tmp_path}/k.c:{name}" for name in ("scales", "back")], suite="chains", max_failures=1
    )
    failed = rows[rows.status == "fail"]
    assert failed.computed_scales.tolist()[0] == "q" and "never writes" in failed.reason.tolist()[0]
    assert failed.norm_backward.tolist()[-1]


def test_gradients_and_scales_are_timed(quick_start):
    axes = {"seq": 4, "batch": 1, "norm": "head", "inplace": False}
    rows = rope_bench.perf(torchs_layer_norm, suite="train", axes=axes, device="cpu", seconds=0.01)
    assert rows[rows.time_us > 0].backward.any()
    rows = rope_bench.perf(scales_for_each_head, suite="train", axes=axes, device="cpu", seconds=0.01)
    assert (rows.time_us > 0).any() and not rows.status.isin(["fail", "error"]).any()


@pytest.mark.parametrize("over", ["head", "token"])
@pytest.mark.parametrize("centred", [False, True])
def test_the_reference_agrees_with_autograd(over, centred):
    torch.manual_seed(0)
    x, gradient = torch.randn(2, 2, 3, 4, 6, dtype=torch.float64)
    shape = (6,) if over == "head" else (4, 6)
    leaves = [t.requires_grad_() for t in (x.clone(), *torch.randn(2, *shape, dtype=torch.float64))]
    normed = F.layer_norm(leaves[0], shape, eps=0.1) if centred else F.rms_norm(leaves[0], shape, eps=0.1)
    y, (weight, bias) = normed * (leaves[1] + 1) + leaves[2], (t.detach().flatten() for t in leaves[1:])
    options = {"eps": 0.1, "offset": 1.0, "over": over, "centred": centred}
    np.testing.assert_allclose(
        rope_reference.rms_norm(x, weight, bias=bias, **options), y.detach(), atol=1e-12
    )
    found = rope_reference.rms_norm_backward(gradient, x, weight, **options)
    for ours, theirs in zip(found, torch.autograd.grad(y, leaves, gradient), strict=True):
        np.testing.assert_allclose(ours.ravel(), theirs.flatten(), atol=1e-12)


def test_the_reference_computes_scales():
    x = np.array([448.0, -896.0, 0.0, 0.0, 3.0, 1.0]).reshape(1, 1, 1, 6)
    codes, scales = rope_reference.quantize_fp8_groups(x, 2, floor=448 / 1024, power_of_two=True)
    assert scales.ravel().tolist() == [2.0, 2.0**-10, 2.0**-7]
    assert codes.ravel().tolist() == [224.0, -448.0, 0.0, 0.0, 384.0, 128.0]
