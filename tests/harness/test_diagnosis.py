"""None of these kernels is a planted fault, so they test what `audit` does not."""

import functools
import logging
import shlex

import pytest
import torch

import rope_bench
from rope_bench._bindings.spec import parse_specs
from rope_bench._cases.case import Case
from rope_bench._cases.resolve import resolve, vary
from rope_bench._cases.selection import select
from rope_bench._devices.choosing import device_named
from rope_bench._devices.device import Device
from rope_bench._diagnosis.in_parent.conditions import condition
from rope_bench._results.reading import flat_rows, read_run
from rope_bench._runs.request import Request
from rope_bench._runs.run import execute
from rope_bench._stages.judge import judge
from rope_bench._stages.observation import Observation
from rope_bench._stages.operation import Operation
from rope_bench._stages.probing import explain_values
from rope_bench._stages.stage import Contract

SUITE = """
[[grid]]
dtype = ["float32", "bfloat16"]
batch = 2
seq = 5
heads = [3, 4]
rotary_dim = ["all", 0.5]
inplace = false
positions = "scattered"
base = [10000, 100]
"""
KEPT = {}


def turn(x, cos, sin):
    pairs = cos.shape[-1]
    u, v, cos, sin = x[..., :pairs].float(), x[..., pairs : 2 * pairs].float(), cos.float(), sin.float()
    return torch.cat([u * cos - v * sin, u * sin + v * cos, x[..., 2 * pairs :]], -1).to(x.dtype)


def by_rows(x, cos, sin):
    return turn(x, cos[: x.shape[1], None], sin[: x.shape[1], None])


def by_angles(x, positions, inv_freq):
    angles = positions[..., None, None].float() * inv_freq.float()
    return turn(x, angles.cos(), angles.sin())


def ladder(base, width):
    return base ** -(torch.arange(0, width, 2).double() / width)


def refuses_vast_heads(x, cos, sin):
    if x.shape[2] > 65_535:
        raise RuntimeError("invalid argument")
    return by_rows(x, cos, -sin)


def refuses_many_heads(x, cos, sin):
    if x.shape[2] > 1024:
        raise RuntimeError("invalid argument")
    return by_rows(x, cos, -sin)


def swapped_tables(x, cos, sin):
    return by_rows(x, sin, cos)


def two_ahead(x, positions, inv_freq):
    return by_angles(x, positions + 2, inv_freq)


def one_behind(x, positions, inv_freq):
    return by_angles(x, (positions - 1).clamp(min=0), inv_freq)


def counts_on(x, positions, inv_freq):
    return by_angles(x, positions[:, :1] + torch.arange(x.shape[1]), inv_freq)


def slow_tail(x, positions, inv_freq):
    return by_angles(x, positions, torch.cat([inv_freq[:2], inv_freq[2:] / 4]))


def slightly_fast(x, positions, inv_freq):
    return by_angles(x, positions, inv_freq * (1 + 3e-6))


def slightly_drifting(x, positions, inv_freq):
    return by_angles(x, positions, inv_freq * (1 + 1e-5 * torch.arange(len(inv_freq)) / len(inv_freq)))


def second_pair_fast(x, positions, inv_freq):
    return by_angles(x, positions, inv_freq * (1 + 1e-3 * (torch.arange(len(inv_freq)) == 1)))


def too_long(x, cos, sin):
    return by_rows(x, cos.float() * 1.25, sin.float() * 1.25)


def odd_head_skipped(x, cos, sin):
    out, heads = torch.empty_like(x), x.shape[2] // 2 * 2
    out[:, :, :heads] = by_rows(x, cos, sin)[:, :, :heads]
    return out


def last_head_skipped(x, cos, sin):
    return torch.cat([by_rows(x, cos, sin)[:, :, :-1], x[:, :, -1:]], 2)


def first_base_kept(x, positions, base):
    return by_angles(x, positions, KEPT.setdefault(x.shape[-1], ladder(base, x.shape[-1])))


def adjacent(x, cos, sin):
    width = 2 * cos.shape[-1]
    order = torch.cat([torch.arange(width).view(-1, 2).T.flatten(), torch.arange(width, x.shape[-1])])
    return by_rows(x[..., order], cos, sin)[..., order.argsort()]


def overwrites(x, cos, sin):
    x.copy_(by_rows(x, cos, sin))


def textbook(q, k, cos, sin):
    cos, sin, half = cos[:, None], sin[:, None], q.shape[-1] // 2
    return tuple(x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (q, k))


@rope_bench.kernel(angles="exact")
def claims_exact(x, positions, inv_freq):
    return by_angles(x, positions, inv_freq)


@pytest.fixture(scope="module")
def run(shared_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("diagnosis")
    (folder / "suite.toml").write_text(SUITE)

    @functools.cache
    def verify(name, case=None, **settings):
        path = folder / f"{name}-{bool(case)}.jsonl"
        suites, cases = ([], [case]) if case else ([folder / "suite.toml"], [])
        selection = select("verify", suites, settings=settings, cases=cases)
        request = Request(command="verify", specs=parse_specs([f"{__file__}:{name}"]), selection=selection)
        execute(request, path, server=shared_server)
        return read_run(path)

    return verify


@pytest.mark.parametrize(
    ("name", "cause", "words", "when"),
    [
        ("swapped_tables", "direction", "cos and sin have changed places", "in every case of this run"),
        ("two_ahead", "position", "positions are off by +2", "in every case of this run"),
        ("slow_tail", "frequency", "pairs 2 and 3 turn 4.00 times too slow", "in every case of this run"),
        ("too_long", "magnitude", "scaled by 1.25, not 1", "in every case of this run"),
        ("odd_head_skipped", "unwritten", "never writes", "only when heads is odd"),
        ("last_head_skipped", "unwritten", "skips head 1 of q", "in every case of this run"),
        ("first_base_kept", "state", "after a call with another base", ""),
    ],
)
def test_one_fault_is_one_finding(run, name, cause, words, when):
    stored = run(name)
    rows, (finding,) = flat_rows([stored]), stored.findings
    assert set(rows[rows.status == "fail"].cause) == {cause}
    assert (finding.cause, finding.condition, finding.declaration) == (cause, when, "")
    assert words in finding.summary


def test_no_position_is_minus_zero(run):
    reasons = flat_rows([run("one_behind", "batch=1,2,3 seq=5,6,7 source=angles positions=packed")]).reason
    assert not reasons.str.contains("position -0").any()
    assert reasons.str.contains("gets position 0 instead of 1").any()


def test_rules_that_one_case_cannot_tell_apart_are_all_named(run):
    stored = run("counts_on", "batch=2 seq=9 source=angles positions=packed")
    (reason,), (finding,) = flat_rows([stored]).reason, stored.findings
    assert "by its index in the sequence, or it counts on from each row's first position" in reason
    assert finding.summary.startswith("it counts on from each row's first position:")


@pytest.mark.parametrize("name", ["slightly_fast", "slightly_drifting"])
def test_an_error_barely_past_the_bound_is_one_of_precision(run, name):
    (finding,) = run(name).findings
    assert finding.cause == "angle-precision" and "positions" not in finding.summary


def test_a_first_frequency_that_is_right_is_not_blamed(run):
    (finding,) = run("second_pair_fast", dtype=("float32",)).findings
    assert finding.summary == "pair 1 turns 1.00100 times too fast"


@pytest.mark.parametrize(("name", "cause"), [("odd_head_skipped", "unwritten"), ("first_base_kept", "state")])
def test_a_findings_command_reproduces_it(run, name, cause):
    (finding,) = run(name).findings
    again = flat_rows([run(name, shlex.split(finding.command)[-1])])
    assert again[["case", "status", "cause"]].values.tolist() == [[finding.case, "fail", cause]]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adjacent", 'pairing="adjacent"'),
        ("overwrites", "inplace=True"),
        ("claims_exact", ""),
        ("textbook", 'partial=False, order="bhsd", tables="full", arithmetic="native"'),
    ],
)
def test_a_wrong_declaration_gets_the_right_line(run, name, options):
    (finding,) = run(name, max_position=(1500,)).findings
    assert finding.declaration == f"@rope_bench.kernel({options})"


def a_row_ahead(x, cos, sin):
    rows = torch.arange(x.shape[1]) + 1
    return by_rows(x, cos[rows], sin[rows])


def test_a_look_past_the_tables_is_a_wrong_position(run):
    (finding,) = run("a_row_ahead", "dtype=float32 seq=5 source=table spare_rows=0").findings
    assert finding.cause == "position" and "past the tables' last row" in finding.summary


def test_a_right_kernel_has_no_finding(run):
    stored = run("by_angles")
    assert set(flat_rows([stored]).status) == {"pass"}
    assert not stored.findings


def test_a_threshold_is_measured_not_read_off_the_suite():
    failing, passing = [Case(seq=5000)], [Case(seq=seq) for seq in range(1, 40)]
    words = condition(failing, passing, failing[0], lambda case: case.seq > 2048)
    assert words == "only when seq is 2,049 or more"


def test_a_size_that_passes_by_luck_does_not_raise_a_threshold():
    failing, passing = [Case(seq=5000)], [Case(seq=seq) for seq in range(1, 40)]
    words = condition(failing, passing, failing[0], lambda case: case.seq > 2050)
    assert words == "only when seq is 2,049 or more"


def test_a_threshold_of_positions_may_be_a_power_of_two():
    def case(largest):
        return Case(source="angles", positions="scattered", max_position=largest)

    words = condition(
        [case(66_000)], list(map(case, range(40, 80))), case(66_000), lambda c: c.max_position >= 2**16
    )
    assert words == "only when the largest position is 65,536 or more"


def test_a_threshold_of_elements_is_not_taken_for_one_of_tokens():
    def fails(case):
        return case.batch * case.seq * case.heads * case.head_dim > 2**16

    cases = [Case(seq=seq, head_dim=d, rotary_dim=d) for seq in (9, 70, 300, 900) for d in (16, 32, 64, 256)]
    failing, passing = [*filter(fails, cases)], [case for case in cases if not fails(case)]
    assert "batch × seq × heads × head_dim is 65,537 or more" in condition(
        failing, passing, failing[0], fails
    )


def test_a_vast_cache_counts_as_a_vast_offset():
    failing = [Case(layout="sparse-heads")] * 8 + [Case(k_heads=1, store="k", cache_layout="sparse")] * 8
    passing = [Case(context=context) for context in ("plain", "no-grad", "inference")] * 9
    assert (
        condition(failing, passing, failing[0], lambda _: False) == "only when an offset passes 2^31 elements"
    )


def test_one_failure_gets_no_condition_that_cannot_be_tested():
    def fails(case):
        return None if case.heads > 2 or case.k_heads > 2 else case.seq > 256

    passing = [Case(heads=64, seq=seq) for seq in range(1, 60)]
    failure, plain, least = (Case(heads=h, seq=n) for h, n in ((2, 259), (1, 259), (1, 257)))
    assert condition([failure], passing, plain, fails, [least]) == "only when seq is 257 or more"


def test_what_the_failures_share_by_accident_is_not_a_condition():
    failing = [Case(heads=3, conjugate=True, seq=seq) for seq in range(1, 30)]
    passing = [vary(case, heads=4, conjugate=False) for case in failing]
    assert (
        condition(failing, passing, failing[5], lambda case: case.heads % 2 == 1) == "only when heads is odd"
    )


def test_a_trace_shows_each_probe_and_its_answer(cli, kernels):
    ran = cli("verify", "-v", "-b", f"{kernels()}:backwards_at_3", "--case", "seq=3")
    logging.getLogger("rope_bench.trace").setLevel(logging.NOTSET)
    assert "missing values? no" in ran.err and "other formula? direction [sine-flipped]" in ran.err


def test_the_probes_need_no_kernel():
    operation = Operation(resolve({"source": "angles", "positions": "scattered"}), device_named("cpu"))
    conjugated = Operation(
        resolve({"source": "angles", "positions": "scattered", "conjugate": True}), operation.kernel_device
    )
    [piece] = operation.pieces("q")
    recorded = conjugated.results["q"].expected(piece, operation.evidence(Contract(), {})).value.float()
    evidence = operation.evidence(Contract(), {"q": recorded})
    errors = judge(operation, evidence)
    assert explain_values(Observation(operation, evidence, errors.clearest, ("q",))).key == "sine-flipped"


def test_the_oracle_stays_on_the_cpu_for_a_device_without_float64():
    class Single(Device):
        has_float64 = False

    case = resolve({"seq": 2**14})
    assert Operation(case, Device(torch.device("meta"))).device.type == "meta"
    assert Operation(case, Single(torch.device("meta"))).device.type == "cpu"


@pytest.mark.parametrize(
    ("name", "heads", "words"),
    [
        ("refuses_vast_heads", 65_539, "when heads is this large, it raises RuntimeError"),
        ("refuses_many_heads", 1025, "it raises RuntimeError"),
    ],
)
def test_an_exception_that_needs_a_large_size_is_not_taken_for_swapped_axes(run, name, heads, words):
    [finding] = run(name, f"batch=1 seq=2 heads={heads} head_dim=4 source=table").findings
    assert finding.summary.startswith(words) and finding.cause != "layout"


def test_a_wrong_position_is_named_in_a_long_sequence_of_one_pair(tmp_path):
    (tmp_path / "suite.toml").write_text("[[grid]]\nbatch = 1\nseq = 524281\nheads = 1\nhead_dim = 2\n")
    rows = rope_bench.verify("fault:positions-in-short", suite=tmp_path / "suite.toml", isolate=False)
    assert rows.cause.tolist() == ["position"]


def test_a_fault_that_strikes_once_is_not_blamed_on_the_use_that_it_struck_in(tmp_path):
    calls = []

    def rope(x, cos, sin):
        calls.append(None)
        return turn(x, cos[:, None], sin[:, None]) + (len(calls) == strikes_at)

    (tmp_path / "suite.toml").write_text("[[grid]]\nseq = 5\n")
    strikes_at = 0
    assert rope_bench.verify(rope, suite=tmp_path / "suite.toml", isolate=False).status.tolist() == ["pass"]
    strikes_at = len(calls)  # the last call, which is on buffers that were used before
    calls.clear()
    [row] = rope_bench.verify(rope, suite=tmp_path / "suite.toml", isolate=False).itertuples()
    assert row.status == "fail" and "same call" in row.reason and "a second time" not in row.reason
