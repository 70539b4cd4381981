"""Kernels that append to caches and attend over them, written one row at a time as a user might."""

import inspect
import shutil

import numpy as np
import pytest
import torch

import rope_bench
import rope_reference
from rope_backends._faults import PlantedFault
from rope_bench._cases.planning import plan
from rope_bench._cases.resolve import resolve
from rope_bench._cases.suite import load_suite
from rope_bench._checks.session import launch_once
from rope_bench._checks.subject import open_subject
from rope_bench._checks.trial import run_trial
from rope_bench._diagnosis.in_worker.investigator import Investigator
from rope_bench._diagnosis.in_worker.redeclaring import right_declaration
from rope_bench._operands.memory import Guarding
from rope_bench._stages.judge import judge
from rope_bench._stages.observation import Observation
from rope_bench._stages.operation import Operation
from rope_bench._stages.probing import remedies_for
from rope_bench._stages.stage import Draw

CACHES = "q k_cache v_cache cache_seqlens "
APPENDS = CACHES + "k v "


def kernel(names, slip="", does=None, **declared):
    """It takes these parameters, and computes what `does` says, or else what it declares."""
    does = declared if does is None else does
    unrotated = does.get("cache_holds") == "unrotated"

    def turned(x, positions, a):
        if "cos" in a:
            cos, sin = (a[name][positions, None].float() for name in ("cos", "sin"))
        else:
            pairs, base = x.shape[-1] // 2, {"usual base": 1e4, "other base": 3e5}.get(slip, a["base"])
            angles = positions[:, None, None] * base ** -(torch.arange(pairs).double() / pairs)
            cos, sin = angles.cos().float(), angles.sin().float() * (-1 if slip == "sine" else 1)
        if slip == "still":
            cos, sin = cos.clone(), sin.clone()
            cos[..., -1], sin[..., -1] = 1, 0
        if slip == "next row":
            a["cos"][positions + 1]
        u, v, rest = x.float().split([cos.shape[-1]] * 2 + [x.shape[-1] - 2 * cos.shape[-1]], -1)
        return torch.cat([u * cos - v * sin, u * sin + v * cos, rest], -1).to(x.dtype)

    def one_row(b, a):
        seq, page, causal = a["q"].shape[1], a["k_cache"].shape[1], a.get("causal", True)
        start = int(a["cache_seqlens"][b]) - (0 if "k" in a else seq)
        places = torch.arange(start + seq)
        pages = (
            a["block_table"][b].long()[places // page] if "block_table" in a else torch.full_like(places, b)
        )
        own, held = places[start:], (pages, places % page)
        before = a["k_cache"][held], a["v_cache"][held]
        if "k" in a:
            new = tuple(index[start:] for index in held)
            new = (new[0], (new[1] - 1).clamp(min=0)) if slip == "place" else new
            new = (new[0][:1].expand(seq), new[1]) if slip == "one page" else new
            a["k_cache"][new] = a["k"][b] if unrotated else turned(a["k"][b], own, a)
            if slip != "no v":
                a["v_cache"][new] = a["v"][b]
        one_position = does.get("unmasked_queries") == "one-row" and not causal
        q = turned(a["q"][b], own[:1] if one_position else own + 3 * (slip == "q"), a)
        if does.get("inplace"):
            a["q"][b] = q * (2 if slip == "clobbers" else 1)
        if not does.get("attends"):
            return q
        keys, values = before if slip == "early" else (a["k_cache"][held], a["v_cache"][held])
        keys = torch.cat([keys[:start], a["k"][b]]) if slip == "raw k" else keys
        q = q.half().to(q.dtype) if slip == "half q" else q
        keys = turned(keys, places + (slip == "keys"), a) if unrotated else keys
        seen = places <= (own[:, None] if causal and slip != "mask" else places[-1:, None])
        seen = seen & (places != 5) if slip == "skips" else seen
        return torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(0, 1)[None].contiguous() for x in (q, keys, values)),
            attn_mask=seen,
            scale=None if slip == "scale" else a.get("softmax_scale"),
            enable_gqa=True,
        )[0].transpose(0, 1)

    def function(**a):
        return torch.stack([one_row(b, a) for b in range(len(a["q"]))])

    function.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names.split()]
    )
    return rope_bench.kernel(**declared)(function)


def opened(backend):
    backend = backend if hasattr(backend, "prepare") else rope_bench.as_backend(backend)
    return open_subject(backend, "cpu", None, None)


def cases_of(subject, **axes):
    grids = [grid.with_axes(axes) for grid in load_suite("attention").grids[:1]]
    return [planned.case for planned in plan(grids, subject.scope) if not planned.unsupported]


def first_failure(subject, **axes):
    return next(case for case in cases_of(subject, **axes) if run_trial(subject, case).symptoms)


@pytest.mark.parametrize(
    ("names", "declared"),
    [
        (APPENDS + "cos sin", {}),
        (APPENDS + "cos sin causal block_table", {"unmasked_queries": "one-row", "inplace": True}),
        (APPENDS + "base", {"cache_holds": "unrotated"}),
        (APPENDS + "cos sin", {"attends": True}),
        (APPENDS + "cos sin causal block_table softmax_scale", {"attends": True, "inplace": True}),
        (APPENDS + "base causal", {"attends": True, "unmasked_queries": "one-row"}),
        (APPENDS + "cos sin block_table", {"attends": True, "cache_holds": "unrotated"}),
        (CACHES + "base causal", {"attends": True, "cache_holds": "unrotated"}),
        (CACHES + "cos sin", {}),
    ],
)
def test_a_right_kernel_passes_in_each_form(names, declared):
    subject = opened(kernel(names, **declared))
    cases = cases_of(subject)[:14]
    assert len(cases) == 14
    assert [run_trial(subject, case).symptoms for case in cases] == [{}] * 14


@pytest.mark.parametrize(
    ("names", "slip", "declared", "cause", "words"),
    [
        (APPENDS + "cos sin", "place", {}, "cache", "holds history"),
        (APPENDS + "cos sin", "no v", {"attends": True}, "cache", "never stores all of v"),
        (APPENDS + "cos sin", "q", {}, "position", "off by +3"),
        (APPENDS + "cos sin", "q", {"attends": True, "dtypes": ["bfloat16"]}, "position", "off by +3"),
        (APPENDS + "cos sin", "mask", {"attends": True}, "attention", "the mask is not applied"),
        (APPENDS + "cos sin", "skips", {"attends": True}, "attention", "no wrong rotation of q explains"),
        (
            APPENDS + "cos sin softmax_scale",
            "scale",
            {"attends": True},
            "attention",
            "softmax_scale is ignored",
        ),
        (APPENDS + "cos sin", "clobbers", {"attends": True, "inplace": True}, "cache", "neither its result"),
        (APPENDS + "cos sin", "early", {"attends": True}, "attention", "before the new tokens are in"),
        (APPENDS + "cos sin", "raw k", {"attends": True}, "attention", "meet the new keys unrotated"),
        (APPENDS + "cos sin", "next row", {}, "out-of-bounds", "the tables have no rows to spare"),
        (APPENDS + "cos sin block_table", "one page", {}, "cache", "cross a page's edge"),
        (
            CACHES + "cos sin",
            "still",
            {"attends": True, "cache_holds": "unrotated"},
            "span",
            "the slowest 1 of 16 pairs in q and the keys",
        ),
        (APPENDS + "base", "sine", {"attends": True}, "direction", "the wrong way"),
        (
            CACHES + "base",
            "sine",
            {"attends": True, "cache_holds": "unrotated"},
            "direction",
            "the wrong way",
        ),
        (CACHES + "base", "keys", {"attends": True, "cache_holds": "unrotated"}, "position", "off by"),
        (CACHES + "base", "usual base", {"attends": True, "cache_holds": "unrotated"}, "frequency", "10,000"),
        (
            CACHES + "base",
            "other base",
            {"attends": True, "cache_holds": "unrotated"},
            "frequency",
            "pairs 1 to",
        ),
    ],
)
def test_a_mistake_gets_its_own_cause(names, slip, declared, cause, words):
    subject = opened(kernel(names, slip, **declared))
    investigator = Investigator(subject)
    found = investigator.explain(investigator.reduce(first_failure(subject, base=(500.0,))))
    assert found.cause == cause
    assert words in found.sentence


@pytest.mark.parametrize("option", [{"unmasked_queries": "one-row"}, {"cache_holds": "unrotated"}, {}])
def test_a_finding_gives_the_declaration_that_is_missing(option):
    does = {"attends": True, **option}
    subject = opened(kernel(APPENDS + "cos sin causal", does=does, **({"attends": True} if option else {})))
    case = first_failure(subject, v_dim=(0,), k_heads=(2,))
    advice = right_declaration(subject, {}, [case], {Investigator(subject).about(case).cause}, raises=False)
    assert str(rope_bench.kernel(**does)(lambda: None)._rope_bench_declaration) in advice


@pytest.mark.parametrize(
    ("slip", "declared", "does", "flag"),
    [
        ("half q", {"attends": True}, {"attends": True}, "dtypes=float16,bfloat16"),
        ("", {"inplace": True}, {}, "inplace=false"),
    ],
)
def test_a_kernel_that_is_right_as_it_reads_the_rules_gets_its_declaration(slip, declared, does, flag):
    subject = opened(kernel(APPENDS + "cos sin", slip, does=does, **declared))
    case = first_failure(subject, dtype=("float32",))
    advice = right_declaration(subject, {}, [case], {Investigator(subject).about(case).cause}, raises=False)
    assert flag in advice[1]


def llama(dtype, **axes):
    sizes = {"batch": 2, "seq": 4, "heads": 4, "k_heads": 2, "head_dim": 128, "max_position": 1500}
    form = {"append": "kv", "attention": "softmax", "paged": True, "source": "position-table"}
    return resolve({"dtype": dtype, "positions": "offset", **sizes, **form, **axes})


def ratio_of_the_output(backend, case):
    subject = opened(backend)
    operation = Operation(case, subject.device)
    evidence = operation.evidence(subject.contract, launch_once(subject, operation, Guarding()).outputs)
    return max(float(operation.results["q"].compare(p, evidence).ratio.max()) for p in operation.pieces("q"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_bound_from_both_sides(dtype):
    sdpa = kernel(APPENDS + "cos sin block_table", attends=True)
    for history in ("pairs", "normal", "large"):
        for right in (sdpa, PlantedFault("attention-in-tiles")):
            assert 0.001 < ratio_of_the_output(right, llama(dtype, history=history)) < 0.5
    assert ratio_of_the_output(PlantedFault("hidden-queries-one-ahead"), llama(dtype)) > 50
    assert ratio_of_the_output(PlantedFault("hidden-slow-pairs-still"), llama(dtype)) > 10


def test_a_slight_error_is_not_blamed_on_the_cache():
    subject = opened(kernel(APPENDS + "cos sin block_table", attends=True))
    operation = Operation(llama("float32", spare_places=0, max_position=200), subject.device)
    outputs = launch_once(subject, operation, Guarding()).outputs
    [piece] = operation.pieces("q")
    right = operation.results["q"].compare(piece, operation.evidence(subject.contract, outputs))
    for times, blamed in ((1.5, False), (50, True)):
        wrong = {"q": (right.expected + times * right.allowed).float()}
        evidence = operation.evidence(subject.contract, outputs | wrong)
        seen = Observation(operation, evidence, judge(operation, evidence).worst, ("q",))
        assert any(remedy.cause == "cache" for remedy in remedies_for(operation, seen)) == blamed


def test_lengths_differ_meet_edges_and_advance():
    subject = opened(kernel(APPENDS + "cos sin block_table"))
    operation = Operation(llama("float32", batch=6, attention="none"), subject.device)
    lengths = operation.stages[-1].lengths
    assert {0, 1497} <= set(lengths)
    assert any(length and length % 16 == 0 for length in lengths)
    assert any((length + 4) % 16 == 0 for length in lengths)
    assert max(operation.redrawn(Draw(positions=1)).stages[-1].lengths) < 1497
    assert max(operation.redrawn(Draw(steps_back=2)).stages[-1].lengths) == 1489


@pytest.mark.parametrize(
    ("names", "declared", "words"),
    [
        ("q k cos sin causal", {}, "takes cache_seqlens, k_cache and v_cache"),
        ("q k cos sin", {"attends": True}, "with attends=True, it takes cache_seqlens"),
        (CACHES + "k cos sin", {}, "both k and v, or neither"),
        (APPENDS + "cos sin softmax_scale", {}, "attends=True"),
        (APPENDS + "cos sin k_scale v_scale", {}, "no fp8"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(names, declared, words):
    with pytest.raises(rope_bench.UsageError, match=words):
        rope_bench.as_backend(kernel(names, **declared))


def test_the_reference_agrees_with_torch():
    random = np.random.RandomState(0)
    q, k, v = (random.randn(2, 3, heads, 8) for heads in (4, 2, 2))
    table, lengths = [[4, 1, 0], [2, 5, 3]], np.array([7, 0])
    caches = [random.randn(6, 4, 2, 8) for _ in "kv"]
    after = [
        rope_reference.append_to_cache(c, x, lengths, table) for c, x in zip(caches, (k, v), strict=True)
    ]
    given = dict(
        zip(("q", "k", "v", "k_cache", "v_cache"), map(torch.tensor, (q, k, v, *caches)), strict=True)
    )
    given |= {"cos": torch.ones(12, 4), "sin": torch.zeros(12, 4), "block_table": torch.tensor(table)}
    output = kernel("q", attends=True)(**given, cache_seqlens=lengths)
    np.testing.assert_allclose(after, [given["k_cache"], given["v_cache"]], atol=1e-6)
    np.testing.assert_allclose(rope_reference.attention(q, *after, lengths + 3, table), output, atol=1e-5)
    with pytest.raises(ValueError, match="each from 0 to 9"):
        rope_reference.append_to_cache(caches[0], k, [10, 0], table)


def timed_or_verified(command, backend, folder, grid):
    (folder / "suite.toml").write_text(f'[[grid]]\nk_heads = 2\npositions = "offset"\n{grid}')
    return command(backend, suite=folder / "suite.toml", device="cpu", isolate=False)


def test_perf_gives_a_share_of_a_copy_for_an_append_alone(tmp_path):
    grid = 'append = "kv"\nattention = ["none", "softmax"]'
    rows = timed_or_verified(rope_bench.perf, "torch", tmp_path, grid).set_index("attention")
    assert list(rows["status"]) == ["pass", "pass"]
    assert (rows["time_us"] > 0).all()
    assert rows["copy_ratio"].isna().to_dict() == {"none": False, "softmax": True}


C_KERNEL = """
#include <math.h>
#include <stdint.h>
typedef struct { float *data; int32_t device[2], ndim, dtype; int64_t *shape, *step; uint64_t offset; } T;
static float *head(T *t, int b, int s, int h) {
  return t->data + b * t->step[0] + s * t->step[1] + h * t->step[2];
}
const char attend_signature[] = "q, q_out, k_cache, v_cache, cache_seqlens, base, softmax_scale;"
                                "attends = true, dtypes = ['float32']";
int attend(T *q, T *out, T *keys, T *values, T *lengths, double base, double scale) {
  int64_t seq = q->shape[1], heads = q->shape[2], pairs = q->shape[3] / 2, group = heads / keys->shape[2];
  for (int b = 0; b < q->shape[0]; b++) for (int i = 0; i < seq; i++) for (int h = 0; h < heads; h++) {
    int position = ((int32_t *)lengths->data)[b] - seq + i;
    double total = 0, sums[32] = {0};
    for (int place = 0; place <= position; place++) {
      float *x = head(q, b, i, h), *k = head(keys, b, place, h / group);
      double score = 0;
      for (int j = 0; j < pairs; j++) {
        double angle = position * pow(base, -(double)j / pairs), c = cos(angle), s = sin(angle);
        score += (x[j] * c - x[j + pairs] * s) * k[j] + (x[j] * s + x[j + pairs] * c) * k[j + pairs];
      }
      total += score = exp(score * scale);
      for (int c = 0; c < out->shape[3]; c++) sums[c] += score * head(values, b, place, h / group)[c];
    }
    for (int c = 0; c < out->shape[3]; c++) head(out, b, i, h)[c] = sums[c] / total;
  }
  return 0;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_kernel_in_c(tmp_path):
    (tmp_path / "attend.c").write_text(C_KERNEL)
    grid = 'v_dim = [0, 24]\nscore_scale = ["usual", "larger"]'
    rows = timed_or_verified(rope_bench.verify, f"{tmp_path}/attend.c:attend", tmp_path, grid)
    assert list(rows["status"]) == ["pass"] * 4
