"""A function gets what it names, and no case that needs more."""

import numpy as np
import pytest
import torch

from rope_bench import UsageError, kernel
from rope_bench._bindings.function import FunctionBackend
from rope_bench._cases.planning import plan
from rope_bench._cases.resolve import resolve
from rope_bench._cases.selection import select
from rope_bench._cases.spelling import spelled_axes
from rope_bench._cases.suite import load_suite
from rope_bench._checks.subject import open_subject
from rope_bench._checks.trial import run_trial
from rope_reference import Rope


def turned(x, cos, sin, reads="half", writes=None, start=0):
    """The factors broadcast against [batch, seq, heads, pairs]."""
    pairs = cos.shape[-1]
    span = x[..., start : start + 2 * pairs].double()
    u, v = span.chunk(2, -1) if reads == "half" else (span[..., ::2], span[..., 1::2])
    both = torch.stack([u * cos - v * sin, u * sin + v * cos], -2 if (writes or reads) == "half" else -1)
    return torch.cat([x[..., :start], both.flatten(-2).to(x.dtype), x[..., start + 2 * pairs :]], -1)


def by_row(x, cos, sin, **options):
    return turned(x, cos[: x.shape[1], None], sin[: x.shape[1], None], **options)


def by_angle(x, angles, magnitude=1.0):
    return turned(x, angles.cos()[:, :, None] * magnitude, angles.sin()[:, :, None] * magnitude)


def ladder(base, width):
    return base ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)


def flags(x, cos, sin, interleaved, conjugate, inplace, rotary_start, use_1_row_sin_cos, block=4):
    assert {type(flag) for flag in (interleaved, conjugate, inplace, use_1_row_sin_cos)} == {bool}
    assert cos.dim() == 2 and cos.dtype == x.dtype and block == 4
    rows = slice(1 if use_1_row_sin_cos else x.shape[1])
    sin = -sin if conjugate else sin
    y = turned(x, cos[rows, None], sin[rows, None], "adjacent" if interleaved else "half", start=rotary_start)
    return x.copy_(y) if inplace else y


def q_and_k(q, k, cos, sin, positions):
    assert positions.dtype == torch.int64 and positions.shape == q.shape[:2] and positions.min() >= 0
    return [turned(x, cos[positions][:, :, None], sin[positions][:, :, None]) for x in (q, k)]


def fills(x, out, cos, sin):
    assert out is x or out.isnan().all()
    out.copy_(by_row(x, cos, sin))
    return "ignored"


def frequencies(x, positions, inv_freq, magnitude, pair_axis):
    assert (inv_freq.dtype, pair_axis.dtype, positions.dim()) == (torch.float64, torch.int64, 3)
    return by_angle(x, positions[pair_axis].movedim(0, -1) * inv_freq, magnitude)


def whole_head(x, base):
    assert type(base) is float
    return by_angle(x, torch.arange(x.shape[1])[None, :, None] * ladder(base, x.shape[3]))


def part_of_head(x, positions, base, rotary_dim):
    return by_angle(x, positions[..., None] * ladder(base, rotary_dim))


def configured(x, positions, config):
    assert set(config) == {"head_dim", "max_position_embeddings", "rope_parameters"}
    rope = Rope.from_transformers(config, seq_len=int(positions.max()) + 1)
    return by_angle(x, positions[..., None] * torch.tensor(np.array(rope.inv_freq)), rope.magnitude)


@kernel(order="bhsd", tables="full", partial=False)
def like_transformers(q, k, cos, sin):
    assert cos.shape == (q.shape[0], q.shape[2], q.shape[3])
    halves = [x.double().chunk(2, -1) for x in (q, k)]
    return [
        (torch.cat([u, v], -1) * cos[:, None] + torch.cat([-v, u], -1) * sin[:, None]).to(q.dtype)
        for u, v in halves
    ]


@kernel(tables="broadcast", table_dtype="float32", dtypes=("bf16", "float64"))
def broadcast(x, cos, sin):
    assert cos.dim() == 4 and cos.dtype == torch.float32
    return turned(x, cos, sin)


@kernel(pairing="adjacent", output_pairing="half", backward=True, when=lambda case: case.head_dim > 20)
def repairing(x, cos, sin):
    return by_row(x, cos, sin, reads="adjacent", writes="half")


@kernel(inplace=True)
def overwriting(x, cos, sin):
    x.copy_(by_row(x, cos, sin))


BOTH = {False, True}
EXPECTED = {
    flags: {
        "pairing": {"half", "adjacent"},
        "conjugate": BOTH,
        "inplace": BOTH,
        "source": {"table", "one-row"},
    },
    q_and_k: {"k_heads": {1, 2}, "source": {"position-table"}, "conjugate": {False}, "rotary_start": {0}},
    fills: {"inplace": BOTH, "dtype": {"float32", "float16", "bfloat16"}, "backward": {False}},
    frequencies: {"source": {"angles"}, "scaling": {"none", "linear", "yarn", "llama3"}},
    whole_head: {"rotary_dim": {20, 64, 128}, "scaling": {"none"}, "positions": {"sequence"}},
    part_of_head: {"rotary_dim": {10, 20, 32, 64, 128}, "sections": {"none"}},
    configured: {"scaling": {"none", "linear", "yarn", "llama3"}},
    like_transformers: {"source": {"batch-table", "full-table"}, "rotary_dim": {20, 64, 128}},
    broadcast: {
        "source": {"table", "one-row", "batch-table", "head-table"},
        "dtype": {"bfloat16", "float64"},
    },
    repairing: {"pairing": {"adjacent"}, "output_pairing": {"half"}, "backward": BOTH, "head_dim": {64, 128}},
    overwriting: {"inplace": {True}},
}


def opened(function):
    return open_subject(FunctionBackend(function), "cpu", None, None)


def symptoms(function, **axes):
    subject = opened(function)
    (planned,) = plan(select("verify", cases=["seq=7"], settings=spelled_axes(axes)).grids, subject.scope)
    assert not planned.unsupported
    return run_trial(subject, planned.case).symptoms


@pytest.mark.parametrize("function", EXPECTED, ids=lambda function: function.__name__)
def test_a_correct_function_passes_the_cases_that_it_names(function):
    subject = opened(function)
    cases = [planned.case for planned in plan(load_suite("smoke").grids, subject.scope)]
    assert {axis: {getattr(case, axis) for case in cases} for axis in EXPECTED[function]} == EXPECTED[
        function
    ]
    for case in cases:
        assert run_trial(subject, case, repeat=False).symptoms == {}, case


def test_other_parameters_are_listed_as_untested():
    assert opened(flags).profile.untested == ["block"]


@pytest.mark.parametrize(
    ("layout", "strides"),
    [("heads-first", (896, 32, 224, 1)), ("strided", (1792, 256, 64, 2)), ("padded", (1600, 200, 40, 1))],
)
def test_a_view_comes_with_the_strides_of_its_case(layout, strides):
    def rope(x, cos, sin):
        assert x.shape == (2, 7, 4, 32) and x.stride() == strides
        return by_row(x, cos, sin)

    assert symptoms(rope, layout=layout) == {}


def test_a_contract_is_held_as_declared():
    def rounding(x, cos, sin):
        return by_row(x, cos, 0 * sin) + by_row(x, 0 * cos, sin)

    def single(x, positions, inv_freq):
        return by_angle(x, (positions[..., None] * inv_freq.float()).double())

    far = {"positions": "scattered", "max_position": 10**6}
    assert set(symptoms(rounding, dtype="bf16")) == {"values"}
    assert symptoms(kernel(arithmetic="native")(rounding), dtype="bf16") == symptoms(single, **far) == {}
    assert set(symptoms(kernel(angles="exact")(single), **far)) == {"values"}


@pytest.mark.parametrize(
    ("offset", "words"), [(-1, "1 elements before q"), (1, "in a gap"), (3583, "past the end of q")]
)
def test_guards_catch_one_stray_write(offset, words):
    def rope(x, cos, sin):
        x.as_strided((1,), (1,), x.storage_offset() + offset).zero_()
        return by_row(x, cos, sin)

    assert words in symptoms(rope, layout="strided")["guard"]


@pytest.mark.parametrize(
    ("function", "symptom"),
    [
        (lambda x, cos, sin: x.copy_(by_row(x, cos, sin)), "modified"),
        (lambda x, cos, sin: by_row(x, cos, -sin.neg_()), "modified"),
        (lambda x, cos, sin: torch.empty_like(x), "values"),
        (lambda x, out, cos, sin: by_row(x, cos, sin), "values"),
        (lambda x, cos, sin: None, "nothing"),
        (lambda x, cos, sin: by_row(x, cos, sin).double(), "dtype"),
        (lambda x, cos, sin: by_row(x, cos, sin)[0], "shape"),
        (lambda q, k, cos, sin: by_row(q, cos, sin), "shape"),
    ],
)
def test_a_broken_promise_is_a_symptom(function, symptom):
    assert set(symptoms(function)) == {symptom}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "bf16"}, "did you mean 'dtypes'"),
        ({"order": "BHSD"}, "did you mean 'bhsd'"),
        ({"partial": "false"}, "partial cannot be 'false': Expected `bool"),
        ({"when": True}, "function of the case"),
    ],
)
def test_a_bad_declaration_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        kernel(**options)


def test_a_kernel_under_torch_compile_is_not_blamed_for_the_allocation_guard():
    @torch.compile(fullgraph=True, backend="eager")
    def compiled(x, c, s):
        u, v = x.unflatten(-1, (2, -1)).unbind(-2)
        return torch.cat([u * c - v * s, u * s + v * c], dim=-1)

    def rope(x, cos, sin):
        return compiled(x, cos[:, None], sin[:, None])

    trial = run_trial(open_subject(FunctionBackend(rope), "cpu", None, None), resolve({}))
    assert trial.symptoms == {} and trial.errors.bound_ratio > 0


def test_a_workspace_may_grow_although_it_was_allocated_under_guard():
    kept = []

    def rope(x, cos, sin):
        kept[:] = kept or [torch.empty(x.numel())]
        return by_row(kept[0].resize_(x.numel()).view(x.shape).copy_(x), cos, sin)

    subject = open_subject(FunctionBackend(rope), "cpu", None, None)
    assert [run_trial(subject, resolve({"seq": seq})).symptoms for seq in (2, 900)] == [{}, {}]


def test_an_unknown_parameter_gets_no_wild_guess():
    with pytest.raises(UsageError, match="unknown parameter 'page_map'; ours are x, q, k"):
        FunctionBackend(lambda x, cos, sin, page_map: None)
