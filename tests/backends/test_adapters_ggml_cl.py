"""`ggml-cl:` on a small file of our own that takes ggml's arguments, in their old and new counts."""

import pytest

import rope_bench

SOURCE = """
#define TENSOR(ne, nb) int ne##0, int ne##1, int ne##2, int ne##3, \\
    ulong nb##0, ulong nb##1, ulong nb##2, ulong nb##3
#define COMMON global char *x, ulong x_at, global char *p, ulong p_at, global char *f, ulong f_at, \\
    global char *y, ulong y_at, TENSOR(nx, sx), TENSOR(ny, sy), int n_past, int n, int context, float base, \\
    float freq_scale, float ext_factor, float attn_factor, float beta_fast, float beta_slow
#define RAMP_END(turns) (n * log(context / (turns * 2 * M_PI_F)) / (2 * log(base)))
#define BODY(adjacent, vision, sections, is_imrope, start) { \\
    if (get_local_id(0)) return; \\
    int h = get_group_id(0), t = get_group_id(1), b = get_group_id(2), pairs = vision ? n : n / 2; \\
    global float *in = (global float *)(x + x_at + h * sx1 + t * sx2 + b * sx3); \\
    global float *out = (global float *)(y + y_at + h * sy1 + t * sy2 + b * sy3); \\
    int4 s = sections; \\
    for (int i = 0; i < nx0; i++) out[i] = in[i]; \\
    for (int j = 0; j < pairs; j++) { \\
        int axis = (j >= s.x) + (j >= s.x + s.y) + (j >= s.x + s.y + s.z); \\
        if (is_imrope) axis = j < 3 * (j % 3 == 0 ? s.x : j % 3 == 1 ? s.y : s.z) ? j % 3 : 3; \\
        float w = pow(base, -2.0f * (vision ? j - axis * s.x : j) / n), kept = 0, m = attn_factor; \\
        if (f + f_at != x + x_at) w /= ((global float *)(f + f_at))[j]; \\
        if (ext_factor != 0) { \\
            float low = max(0.0f, floor(RAMP_END(beta_fast))); \\
            float high = min(n - 1.0f, ceil(RAMP_END(beta_slow))); \\
            kept = 1 - clamp((j - low) / max(0.001f, high - low), 0.0f, 1.0f); \\
            m *= 1 - 0.1f * log(freq_scale); \\
        } \\
        float angle = ((global int *)(p + p_at))[t + axis * nx2] * w * (kept + freq_scale * (1 - kept)); \\
        int first = start + (adjacent ? 2 * j : j), second = first + (adjacent ? 1 : pairs); \\
        float u = in[first], v = in[second], c = m * cos(angle), z = SIGN m * sin(angle); \\
        out[first] = u * c - v * z; \\
        out[second] = u * z + v * c; \\
    } }
#ifndef SIGN
#define SIGN
#endif
#define ONE_AXIS (int4)(n, 0, 0, 0)
kernel void kernel_rope_vision_f32(COMMON, int4 sections) BODY(0, 1, sections, 0, 0)
#ifdef NEW
kernel void kernel_rope_norm_f32(COMMON, int start) BODY(1, 0, ONE_AXIS, 0, start)
kernel void kernel_rope_neox_f32(COMMON, int start) BODY(0, 0, ONE_AXIS, 0, start)
kernel void kernel_rope_multi_f32(COMMON, int4 sections, int im, int start) BODY(0, 0, sections, im, start)
#else
kernel void kernel_rope_norm_f32(COMMON) BODY(1, 0, ONE_AXIS, 0, 0)
kernel void kernel_rope_neox_f32(COMMON) BODY(0, 0, ONE_AXIS, 0, 0)
kernel void kernel_rope_multi_f32(COMMON, int4 sections) BODY(0, 0, sections, 0, 0)
#endif
"""
SCALINGS = ["none", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional", "axial"]


@pytest.fixture
def verify(quick_start, tmp_path):
    def run(source, options="", **arguments):
        (path := tmp_path / "rope.cl").write_text(source)
        return rope_bench.verify(f"ggml-cl:{path}?{options}", suite="smoke", **arguments)

    return run


@pytest.mark.parametrize("new", [False, True])
def test_the_argument_count_decides_what_a_file_is_asked(verify, new):
    rows = verify(SOURCE, "-DNEW" * new, axes={"scaling": SCALINGS})
    assert set(rows.status) == {"pass"}
    assert set(rows.scaling) == set(SCALINGS) and set(rows.pairing) == {"half", "adjacent"}
    assert (rows.rotary_start > 0).any() == rows.sections.str.startswith("alternating").any() == new


def test_build_options_reach_the_compiler(verify):
    rows = verify(SOURCE, "-DSIGN=-", max_failures=1, axes={"scaling": "none", "sections": "none"})
    assert "fail" in set(rows.status)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("kernel void other(int n) {}", "none of ggml's kernels"),
        ("kernel void kernel_rope_neox_f32(int n) {}", "has 1 arguments; ggml's has 33 or 34"),
        ("kernel void broken(", "does not build"),
    ],
)
def test_another_kind_of_file_is_refused(verify, source, message):
    with pytest.raises(rope_bench.UsageError, match=message):
        verify(source)
