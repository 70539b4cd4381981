"""Each form of call, with a kernel that is right and one with a fault of that form."""

import numpy as np
import pytest
import torch

import rope_bench
from rope_bench import kernel

pytestmark = pytest.mark.filterwarnings("ignore:.*given up on")
SUITE = """
[defaults]
dtype = ["float32", "bfloat16"]
batch = [1, 2]
seq = [3, 6]
heads = 3
k_heads = [1, 2]
head_dim = 16
rotary_dim = ["all", 0.5]
inplace = [false, true]
table_dtype = ["same", "float32"]
source = ["table", "position-table", "batch-table", "angles"]
positions = ["sequence", "scattered", "offset", "ragged", "ragged-offset"]

[[grid]]
sample = 16
layout = ["contiguous", "packed-qkv", "heads-first", "padded", "seq-first"]
sections = ["none", "blocked", "alternating"]
position_dtype = ["int64", "int32"]

[[grid]]
sample = 2
seq = 0

[[grid]]
sample = 2
source = ["table", "position-table"]
arguments = "rewritten-tables"
"""


def turned(x, cos, sin):
    pairs = cos.shape[-1]
    u, v = x[..., :pairs].float(), x[..., pairs : 2 * pairs].float()
    cos, sin = cos.float(), sin.float()
    return torch.cat(
        [(u * cos - v * sin).to(x.dtype), (u * sin + v * cos).to(x.dtype), x[..., 2 * pairs :]], -1
    )


def by_head(x, head_dim):
    return x.unflatten(1, (x.shape[1] // head_dim, head_dim))


def like_vllm(wrong):
    @kernel(order="flat", inplace=True, position_dtypes=("int32", "int64"))
    def rope(positions, q, k, head_dim, cos_sin_cache):
        if wrong and positions.dtype == torch.int32:
            positions = positions // 2
        cos, sin = cos_sin_cache[positions][:, None].chunk(2, -1)
        for x in (by_head(q, head_dim), by_head(k, head_dim)):
            x.copy_(turned(x, cos, sin))

    return rope


def packed(wrong):
    @kernel(order="flat")
    def rope(qkv, heads, k_heads, head_dim, positions, cos_sin_cache):
        assert qkv.shape[1] == (heads + 2 * k_heads) * head_dim
        qkv.copy_(qkv.double())  # harmless to a real v
        x = by_head(qkv, head_dim)[:, : heads + k_heads + wrong]
        x.copy_(turned(x, *cos_sin_cache[positions][:, None].chunk(2, -1)))

    return rope


def complex_table(wrong):
    def rope(x, freqs_cis):
        assert freqs_cis.dtype == torch.complex64
        rows = freqs_cis[: x.shape[1], None]
        return turned(x, rows.real, -rows.imag if wrong else rows.imag)

    return rope


def like_megatron(wrong):
    @kernel(order="sbhd")
    def rope(x, freqs):
        assert freqs.dtype == torch.float32
        angles = freqs[: len(x), None, None]
        return turned(x, (angles.bfloat16() if wrong else angles).float().cos(), angles.sin())

    return rope


def ragged(wrong):
    @kernel(order="thd")
    def rope(x, cos, sin, cu_seqlens, max_seqlen, offsets):
        lengths = cu_seqlens.diff()
        assert cu_seqlens.dtype == torch.int32 and cu_seqlens[-1] == len(x) and max_seqlen == lengths.max()
        tokens = torch.arange(len(x))
        starts = cu_seqlens.unique() if wrong else cu_seqlens  # empty sequences are lost
        own = torch.searchsorted(starts, tokens, right=True) - 1
        rows = (tokens - starts[own] + offsets[own]).clamp(max=len(cos) - 1)
        return turned(x, cos[rows, None], sin[rows, None])

    return rope


def with_offsets(wrong):
    def rope(x, cos, sin, offsets):
        rows = (offsets[:1] if wrong else offsets)[:, None] + torch.arange(x.shape[1])
        return turned(x, cos[rows][:, :, None], sin[rows][:, :, None])

    return rope


def with_sections(wrong):
    @kernel(order="thd", angles="exact")
    def rope(x, positions, inv_freq, sections, alternating):
        pair, counts = torch.arange(len(inv_freq)), torch.tensor(sections)
        axis = torch.arange(len(sections)).repeat_interleave(counts)
        if alternating and not wrong:
            axis = torch.where(pair // 3 < counts[pair % 3], pair % 3, 0)
        angles = positions[axis].T[:, None] * inv_freq
        return turned(x, angles.cos(), angles.sin())

    return rope


def may_overwrite(wrong):
    @kernel(inplace="may")
    def rope(x, cos, sin):
        y = x.contiguous()
        y.copy_(turned(y, cos[: x.shape[1], None], sin[: x.shape[1], None]))
        return x if wrong else y

    return rope


def in_arrays(library):
    def make(wrong):
        xp = np if library == "numpy" else pytest.importorskip("jax.numpy")

        @kernel(arrays=library)
        def rope(x, cos, sin):
            assert isinstance(x, xp.ndarray) and isinstance(cos, xp.ndarray)
            pairs, (c, s) = cos.shape[1], (t[: x.shape[1], None].astype("float32") for t in (cos, sin))
            u, v = x[..., :pairs].astype("float32"), x[..., pairs : 2 * pairs].astype("float32")
            s = -s if wrong else s
            return xp.concatenate([u * c - v * s, u * s + v * c, x[..., 2 * pairs :]], -1).astype(x.dtype)

        return rope

    return make


# What makes the kernel, its fault's cause, and axis values that it must have met.
FORMS = {
    "vllm": (like_vllm, "position", {"position_dtype": {"int32", "int64"}, "layout": {"packed-qkv"}}),
    "qkv": (packed, "input-modified", {"packed_v": {True}}),
    "freqs_cis": (complex_table, "direction", {"dtype": {"bfloat16"}}),
    "freqs": (like_megatron, None, {"layout": {"seq-first"}, "table_of": {"angles"}}),
    "cu_seqlens": (ragged, "position", {"positions": {"ragged", "ragged-offset", "offset"}}),
    "offsets": (with_offsets, "position", {"positions": {"offset"}}),
    "sections": (with_sections, "axis", {}),
    "may": (may_overwrite, "layout", {"layout": {"contiguous", "padded"}}),
    "numpy": (in_arrays("numpy"), "direction", {"dtype": {"bfloat16"}, "layout": {"padded"}}),
    "jax": (in_arrays("jax"), "direction", {"dtype": {"bfloat16"}}),
}


@pytest.fixture
def suite(tmp_path, quick_start):
    (tmp_path / "forms.toml").write_text(SUITE)
    return tmp_path / "forms.toml"


@pytest.mark.parametrize("form", FORMS)
def test_a_right_kernel_passes_and_is_timed(form, suite, lengths):
    make, _, met = FORMS[form]
    rows = rope_bench.verify(make(False), suite=suite, device="cpu")
    assert rows[rows.status != "pass"].reason.tolist() == []
    assert all(values <= set(rows[axis]) for axis, values in met.items())
    one = {"batch": 1, "seq": 8, "k_heads": 1}
    timed = rope_bench.perf(make(False), suite=lengths(1), axes=one, device="cpu", seconds=0.01)
    assert timed.status.tolist() == ["pass"] and timed.time_us[0] > 0


@pytest.mark.parametrize("form", FORMS)
def test_a_fault_of_the_form_is_named(form, suite):
    make, cause, _ = FORMS[form]
    rows = rope_bench.verify(make(True), suite=suite, device="cpu", max_failures=2)
    assert "fail" in set(rows.status) and (not cause or set(rows.cause.dropna()) == {cause})


@pytest.mark.parametrize(("sign", "passes"), [(-1, True), (1, False)])
def test_a_full_table_of_angles(quick_start, sign, passes):
    @kernel(tables="full", partial=False)
    def rope(x, freqs):
        u, v = x.float().chunk(2, -1)
        angles = freqs[..., None, :]
        return (x * angles.cos() + torch.cat([sign * v, u], -1) * angles.sin()).to(x.dtype)

    rows = rope_bench.verify(rope, suite="smoke", device="cpu", max_failures=1)
    assert (set(rows.status) == {"pass"}) == passes


def test_a_known_name_with_a_default_gets_values(suite):
    def rope(x, cos, sin, head_dim=0):
        assert head_dim == x.shape[3]
        return turned(x, cos[: x.shape[1], None], sin[: x.shape[1], None])

    assert set(rope_bench.verify(rope, suite=suite, device="cpu").status) == {"pass"}


def test_a_result_must_have_the_shape_that_was_given(suite):
    @kernel(order="thd")
    def rope(x, cos, sin):
        return x.clone()[None]

    rows = rope_bench.verify(rope, suite=suite, device="cpu", max_failures=1)
    assert "with shape [1, " in rows.reason[0] and rows.status[0] == "fail"


def test_other_projects_names_are_bound_as_ours(suite):
    def theirs(position_ids, query, key, head_size, cos_sin_cache, is_neox):
        assert is_neox
        like_vllm(False)(position_ids, query, key, head_size, cos_sin_cache)

    options = {"declare": "order=flat inplace=true", "axes": {"pairing": "half"}}
    rows = rope_bench.verify(theirs, suite=suite, device="cpu", **options)
    assert set(rows.status) == {"pass"}


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda qkv, cos, sin: None, {}, 'order="flat"'),
        (lambda x, cos, sin, cu_seqlens: None, {}, 'order="thd"'),
        (lambda x, cos, sin, sections: None, {}, "goes with positions"),
        (lambda x, freqs_cis: None, {"tables": "full"}, "is for cos and sin"),
        (lambda x, cos, sin: None, {"arrays": "numpy", "backward": True}, "autograd"),
        (lambda x, out, cos, sin: None, {"arrays": "jax"}, "cannot be written"),
    ],
)
def test_a_form_that_cannot_work_is_refused(function, options, words):
    with pytest.raises(rope_bench.UsageError, match=words):
        rope_bench.as_backend(kernel(**options)(function))
