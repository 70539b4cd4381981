"""Kernels that are right once, or on plain arguments, or until they are timed."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import rope_bench
from rope_bench._cases.case import element_count
from rope_bench._cases.planning import plan
from rope_bench._cases.positions import axes_agree, make_positions
from rope_bench._cases.resolve import resolve
from rope_bench._cases.scope import Scope
from rope_bench._cases.suite import load_suite

CPU = "--device", "cpu"
INDEXED = "source=position-table positions=scattered"


def outcome(cli, command, backend, case, *flags):
    ran = cli(command, "-b", backend, "--case", case, *CPU, "--out", "run.jsonl", *flags)
    rows = rope_bench.load_results("run.jsonl")
    Path("run.jsonl").unlink()
    return ran, rows


@pytest.mark.parametrize(
    ("fault", "twin", "case", "words"),
    [
        ("result-cached-by-address", "result-cached-by-version", "seq=3", "called a second time"),
        ("rows-cached-by-address", "rows-cached-by-version", f"{INDEXED} batch=1 seq=1", "and positions"),
        ("decodes-into-one-buffer", "serving", "seq=1 context=inference", "overwrote the result"),
        ("window-only-slides-on", "growing", "source=angles calls=other-request batch=1", "another request"),
        (
            "tables-kept-from-inference",
            "growing",
            "source=angles calls=inference context=autograd",
            "inference_mode",
        ),
        ("tires-of-a-buffer", "serving", "calls=shorter", "again after 24 calls"),
        ("thread-not-joined", "thread-joined", "seq=3", "still writing"),
        ("backward-negates-saved-sine", "autograd", "backward=true", "run backward a second time"),
        ("backward-takes-latest-tables", "autograd", "backward=true calls=overtaken", "another forward pass"),
        (
            "kept-under-inference-mode",
            "kept-outside-inference-mode",
            "backward=true calls=inference",
            "earlier",
        ),
    ],
)
def test_state_fails_and_its_twin_passes(cli, fault, twin, case, words):
    ran, rows = outcome(cli, "verify", f"fault:{fault}", case)
    assert ran.status == 1 and rows.cause[0] == "state" and words in rows.reason[0]
    assert outcome(cli, "verify", f"fault:{twin}", case)[0].status == 0


@pytest.mark.parametrize(
    ("mistake", "cause"), [("at[0] == 30", "unknown"), ("at[0] == 30 and len(calls) > 1", "state")]
)
def test_a_wrong_step_of_a_loop_is_state_only_if_it_needs_the_earlier_ones(cli, kernels, mistake, cause):
    path = kernels(f"""
        calls = []
        def rope(x, cos, sin, positions):
            calls.append(at := positions[0])
            return right(x, cos[at], -sin[at] if {mistake} else sin[at])
    """)
    loop = "calls=decoding batch=1 seq=1 source=position-table positions=offset max_position=40"
    ran, rows = outcome(cli, "verify", f"{path}:rope", loop)
    assert (ran.status, rows.cause[0]) == (1, cause) and "step 27 of a decoding loop" in rows.reason[0]


def test_the_shorter_call_before_one_token_is_not_empty(cli, kernels):
    path = kernels("""
        import os
        def rope(x, cos, sin):
            return right(x, cos, sin) if x.numel() else os.abort()
    """)
    assert outcome(cli, "verify", f"{path}:rope", "seq=1 calls=shorter")[0].status == 0


def test_autograds_own_backward_pass_is_right_on_infinite_gradients(cli, kernels):
    path = kernels("""
        @rope_bench.kernel(backward=True)
        def rope(x, cos, sin):
            span = 2 * cos.shape[-1]
            return torch.cat([right(x[..., :span], cos, sin), x[..., span:]], -1)
    """)
    assert outcome(cli, "verify", f"{path}:rope", "backward=true data=nonfinite rotary_dim=8")[0].status == 0


@pytest.mark.parametrize("cache", ["model", "cold"])
def test_a_backward_pass_that_frees_what_it_saved_is_timed(cli, kernels, cache):
    path = kernels("""
        class Once(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, cos, sin):
                ctx.tables = [(cos, -sin)]
                return right(x, cos, sin)
            @staticmethod
            def backward(ctx, gradient):
                return right(gradient, *ctx.tables.pop()), None, None
        def rope(x, cos, sin):
            return Once.apply(x, cos, sin)
    """)
    ran, rows = outcome(cli, "perf", f"{path}:rope", "backward=true", "--seconds", 0.01, "--cache", cache)
    assert ran.status == 0 and rows.time_us[0] > 0


@pytest.mark.parametrize(("assumes", "status"), [((), 1), (("constant-positions",), 0)])
def test_a_backend_may_derive_from_positions_only_if_it_says_so(cli, kernels, assumes, status):
    path = kernels(f"""
        class Gathers:
            def open(self, device):
                return rope_bench.Profile(tensors="cpu", assumes={assumes})
            def why_unsupported(self, case):
                return None
            def prepare(self, job):
                cos, sin = job.cos[job.positions[0, 0]], job.sin[job.positions[0, 0]]
                return lambda: (right(job.q, cos, sin), job.k)
    """)
    assert outcome(cli, "verify", f"{path}:Gathers", f"{INDEXED} batch=1")[0].status == status


@pytest.mark.parametrize("cache", ["model", "cold"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [("tires-while-timed", "wrong q"), ("lazy-result", "Lazy"), ("clock-replaced", "perf_counter")],
)
def test_a_kernel_that_dodges_the_clock_gets_no_time(cli, fault, words, cache):
    ran, rows = outcome(cli, "perf", f"fault:{fault}", "seq=64", "--seconds", 0.01, "--cache", cache)
    assert ran.status == 1 and rows.time_us.isna().all()
    assert rows.reason[0].startswith("while being timed") and words in rows.reason[0]
    assert "rope-bench perf -b" in ran.out and "fastest" not in ran.out


def test_no_timed_call_sees_the_data_of_another_or_leaves_its_context(cli, kernels, tmp_path):
    path = kernels(f"""
        def rope(x, cos, sin):
            with open("{tmp_path}/calls", "a") as log:
                print(torch.is_autocast_enabled("cpu"), x.flatten()[:4].tolist(), file=log)
            return right(x, cos, sin)
    """)
    assert outcome(cli, "perf", f"{path}:rope", "context=autocast", "--seconds", 0.01)[0].status == 0
    calls = Path("calls").read_text().splitlines()
    calls = calls[[call.split()[0] for call in calls].index("True") :]  # after the look for a backward pass
    assert {call.split()[0] for call in calls} == {"True"}
    # The first are the checks and the set-up, on the case's own data.
    timed = calls[len(calls) - calls[::-1].index(calls[0]) :]
    assert len(set(timed)) == len(timed) >= 12


@pytest.mark.parametrize(
    ("fault", "arguments", "assumption"),
    [
        ("tables-taken-for-dense", "table-halves", "dense-tables"),
        ("tables-cached-by-address", "rewritten-tables", "constant-tables"),
        ("positions-taken-for-dense", "sliced-positions", "dense-positions"),
    ],
)
def test_an_assumption_fails_and_the_line_that_declares_it_is_shown(cli, fault, arguments, assumption):
    case = f"{INDEXED} arguments=plain,{arguments}"
    ran, rows = outcome(cli, "verify", f"fault:{fault}", case)
    assert ran.status == 1 and rows.status.tolist() == ["pass", "fail"]
    assert f'@rope_bench.kernel(assumes=["{assumption}"])' in ran.out
    assert f"it assumes {assumption}" in rows.reason[1]


def test_a_declared_assumption_is_not_tried_and_a_wrong_kernel_is_not_excused(cli, kernels):
    path = kernels("declared = rope_bench.kernel(assumes='dense-tables')(right)")
    case = "seq=3 arguments=plain,table-halves"
    assert outcome(cli, "verify", f"{path}:declared", case)[1].status[1] == "unsupported"
    assert outcome(cli, "verify", f"{path}:backwards_at_3", case)[1].status.tolist() == ["fail", "fail"]


def test_every_export_says_what_was_not_tested_and_why(cli, kernels):
    path = kernels(
        "narrow = rope_bench.kernel(when=lambda case: case.head_dim < 64 and not case.partial)(right)"
    )
    grids = [
        ("plain", ""),
        ("wide", "head_dim = 128"),
        ("turned", "conjugate = true"),
        ("big", "device = 'gpu'"),
    ]
    Path("s.toml").write_text("".join(f"[[grid]]\nname = '{n}'\nsample = 2\n{line}\n" for n, line in grids))
    exports = [word for kind in ("csv", "html", "markdown", "junit") for word in (f"--{kind}", kind)]
    ran = cli("verify", "-b", f"{path}:narrow", "-s", "s.toml", *CPU, "--out", "run.jsonl", *exports)
    gaps = json.loads(Path("run.jsonl").read_text().splitlines()[1])["not_tested"]
    assert gaps["outside its `when`"] == ["partial rotation", "wide"]
    assert {"turned", "backward"} < set(gaps["not declared"]) and {"big", "graph replay"} < set(
        gaps["needs a GPU"]
    )
    assert len(gaps["in another suite"]) == 1
    for text in (ran.out, *(Path(kind).read_text() for kind in exports[1::2])):
        words = " ".join(text.split())
        assert "Not tested" in words and "down by the kernel" in words and "rotating part of a head" in words


def test_a_run_of_empty_tensors_is_no_pass(cli, kernels):
    ran, rows = outcome(cli, "verify", f"{kernels()}:right", "seq=0")
    assert ran.status == 3 and rows.status.tolist() == ["pass"] and "only on empty tensors" in ran.out


def test_a_kernels_absurd_allocation_is_its_error(cli, kernels):
    path = kernels("import numpy\ndef rope(x, cos, sin): return numpy.empty(2**50)")
    assert outcome(cli, "verify", f"{path}:rope", "layout=sparse-seq seq=3")[1].status.tolist() == ["error"]


def test_raised_is_a_cause_in_a_known_failures_file(cli, kernels):
    path = kernels("def rope(x, cos, sin): return backwards_at_3(x, cos, sin) if x.shape[1] == 3 else 1 / 0")
    Path("known.toml").write_text("[[failure]]\ncause = 'raised'")
    rows = outcome(cli, "verify", f"{path}:rope", "seq=2,3", "--known-failures", "known.toml")[1]
    assert rows.status.tolist() == ["xfail", "fail"]


@pytest.mark.parametrize(
    ("body", "said", "unsaid"),
    [
        (
            "k2[..., p:] = right(k, cos, -sin)[..., p:]",
            "wrong sign in each pair's second output",
            "wrong way",
        ),
        ("k2 = right(k, cos, -sin)", "only k is wrong", "batch row 1"),
        ("q2[..., p:] = k2[..., p:]", "from the data of k", "another token"),
    ],
)
def test_a_sentence_is_true_of_its_row(cli, kernels, body, said, unsaid):
    path = kernels(f"""
        @rope_bench.kernel(partial=False, when=lambda case: case.heads == case.k_heads)
        def rope(q, k, cos, sin):
            q2, k2, p = right(q, cos, sin), right(k, cos, sin), cos.shape[1]
            {body}
            return q2, k2
    """)
    ran, rows = outcome(cli, "verify", f"{path}:rope", "batch=1 heads=2 k_heads=2")
    assert said in rows.reason[0] and said in ran.out and unsaid not in ran.out + rows.reason[0]


def test_shrinking_does_not_trade_wrong_values_for_an_exception(cli, kernels):
    path = kernels("def rope(x, cos, sin): return 1 / 0 if x.dtype == torch.float32 else right(x, cos, -sin)")
    ran, rows = outcome(cli, "verify", f"{path}:rope", "dtype=bf16")
    assert rows.cause[0] == "direction" and "ZeroDivisionError" not in ran.out


def test_shrinking_does_not_trade_an_overrun_for_wrong_values(cli, kernels):
    path = kernels("""
        def rope(x, out, cos, sin):
            out.copy_(right(x, cos, -sin if x.dtype == torch.float32 else sin))
            if x.dtype != torch.float32:
                out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()
    """)
    _, rows = outcome(cli, "verify", f"{path}:rope", "dtype=bf16")
    assert rows.cause[0] == "out-of-bounds"


def test_a_wrapped_offset_is_blamed_on_offsets(cli):
    ran = cli("verify", "-b", "fault:triton-token-offset-32", "-s", "limits", *CPU)
    assert re.search(r"seen: only when (an offset passes 2\^31|layout is sparse-)", ran.out)


def test_standard_has_real_sizes_and_no_axes_that_agree():
    cases = [p.case for p in plan(load_suite("standard").grids, Scope("cpu", {}, True, lambda _: None))]
    assert not any(map(axes_agree, cases))
    real = [case for case in cases if element_count(case) > 2**20 and case.heads >= 32]
    kinds = {(case.head_dim, case.seq > 1, case.sections != "none") for case in real}
    assert kinds >= {(128, a, b) for a in (False, True) for b in (False, True)} | {(256, True, False)}


def test_prompts_have_the_positions_of_real_ones():
    def made(kind, **axes):
        return make_positions(resolve({"source": "angles", "positions": kind, "seq": 40} | axes))

    image = made("image", sections="blocked")[:, 0]
    differs = np.ptp(image, axis=0) > 0
    assert not differs[[0, -1]].any() and differs.sum() > 10 and image[0, -1] == image.max() < 39
    padded = made("left-padded")[0]
    assert padded[0].tolist() == list(range(40)) and padded[1, 0] == 1 and padded[1, -1] < 39
    steps = np.diff(made("tree")[0])
    assert (steps == 0).any() and (steps < 0).any()
    assert np.sort(np.diff(made("repeat")[0])).tolist() == [[0, *[1] * 37, 2]] * 2


def test_many_tokens_share_few_positions_evenly():
    case = resolve(
        {"source": "angles", "positions": "scattered", "batch": 1, "seq": 4100, "max_position": 40}
    )
    counts = np.bincount(make_positions(case).flatten())
    assert len(counts) == 41 and 95 <= counts.min() <= counts.max() <= 105


def test_a_grid_that_a_backend_narrows_to_one_case_keeps_it():
    narrow = Scope(
        "cpu", {"source": ["table"], "table_dtype": ["same"], "positions": ["sequence"]}, True, lambda _: None
    )
    grids = [planned.grid for planned in plan(load_suite("real-sizes").grids, narrow)]
    assert grids == ["real prefill", "real prefill, heads of 256", "real decode"]


def test_each_value_gets_a_sample_of_its_own():
    [grid] = [g for g in load_suite("standard").grids if g.each == "scaling" and not g.only]
    cases = [planned.case for planned in plan([grid], Scope("cpu", {}, True, lambda _: None))]
    assert [case.scaling + case.scaling_parameters for case in cases] == list(grid.axes["scaling"])


@pytest.mark.parametrize(("key", "causes"), [("positions.sum()", ["state"]), ("positions", [])])
def test_a_cache_that_is_keyed_on_a_summary_goes_stale(quick_start, kernels, lengths, key, causes):
    path = kernels(
        "rows = {}\n"
        "def rope(x, cos, sin, positions):\n"
        f"    at = rows.setdefault(str({key}.tolist()), positions[0].clone())\n"
        "    return right(x, cos[at], sin[at])"
    )
    axes = {"batch": 1, "source": "position-table", "positions": "tree", "max_position": 100}
    rows = rope_bench.verify(f"{path}:rope", suite=lengths(1), axes=axes | {"seq": 12}, device="cpu")
    assert rows.cause.dropna().tolist() == causes
