"""What `perf` counts and concludes. How fast anything is belongs to the benchmarks."""

import math
import random
from itertools import pairwise

import pytest
import torch

import rope_bench
from rope_backends._torch import TorchBackend
from rope_bench._cases.resolve import resolve
from rope_bench._checks.subject import open_subject
from rope_bench._devices.choosing import device_named
from rope_bench._stages.operation import Operation
from rope_bench._timing.bench import Bench
from rope_bench._timing.summary import Sample, TimingSetup, is_settled, median_interval, timing_columns

SHAPE = {"dtype": "bfloat16", "batch": 2, "seq": 5, "heads": 3, "k_heads": 1, "head_dim": 192}


def needed_bytes(case):
    return Operation(case, device_named("cpu")).needed_bytes()


@pytest.mark.parametrize(
    ("axes", "size"),
    [
        ({}, 2 * 40 * 192 * 2 + 2 * 5 * 96 * 2),
        ({"rotary_dim": 64}, 2 * 40 * 192 * 2 + 2 * 5 * 32 * 2),
        ({"rotary_dim": 64, "inplace": True}, 2 * 40 * 64 * 2 + 2 * 5 * 32 * 2),
        ({"source": "batch-table", "table_dtype": "float32"}, 2 * 40 * 192 * 2 + 2 * 10 * 96 * 4),
        ({"source": "angles", "positions": "offset"}, 2 * 40 * 192 * 2 + 96 * 8 + 10 * 8),
        # Both batch rows use the same five of a thousand rows.
        (
            {"source": "position-table", "positions": "shared", "max_position": 999},
            30720 + 2 * 5 * 96 * 2 + 80,
        ),
    ],
)
def test_bytes_are_those_that_the_job_needs(axes, size):
    assert needed_bytes(resolve(SHAPE | axes)) == size


def test_the_interval_holds_the_true_median_95_times_in_100():
    generator = random.Random(0)
    intervals = [median_interval([generator.expovariate(1) for _ in range(25)]) for _ in range(2000)]
    assert 0.95 <= sum(low <= math.log(2) <= high for low, _, high in intervals) / 2000 < 0.99


def samples(times, copy=9.0, throttled=False):
    return [Sample(time, copy, throttled) for time in times]


def test_sampling_goes_on_until_the_interval_is_tight():
    assert not is_settled(samples([10.0] * 5))
    assert is_settled(samples([10.0] * 12))
    assert not is_settled(samples([10.0, 11.0] * 10))


def test_figures_and_flags():
    setup = TimingSetup("cuda-graph", 30_000, 5.0, ceiling=1.0)
    steady = timing_columns(setup, samples([10.0] * 12))
    assert (steady["gbps"], steady["copy_ratio"], steady["host_us"]) == (3.0, 0.9, 5.0)
    assert not (steady["noisy"] or steady["throttled"] or steady["above_ceiling"])
    assert timing_columns(setup, samples([10.0, 12.0] * 6))["noisy"]
    assert timing_columns(setup, samples([10.0] * 12, throttled=True))["throttled"]
    assert timing_columns(setup, samples([5.0] * 12))["above_ceiling"]


@pytest.mark.parametrize(("timer", "flagged"), [("cuda-graph", False), ("host-clock", True)])
def test_only_in_a_graph_may_an_early_launch_beat_a_tiny_copy(timer, flagged):
    columns = timing_columns(TimingSetup(timer, 30_000, 5.0, 1.0), [Sample(1.2, 1.55, False)] * 12)
    assert columns["above_ceiling"] == flagged


def test_data_that_is_scaled_in_place_again_and_again_stays_in_range():
    case = resolve(
        {"dtype": "float16", "inplace": True, "source": "angles", "scaling": 'yarn{"attention_factor":2.0}'}
    )
    bench = Bench(open_subject(TorchBackend(), "cpu", None, None), case, "warm")
    for _ in range(30):
        bench.sample()
        assert bench._sets._sessions[0].job.q.isfinite().all()


def test_only_right_and_compiled_kernels_are_timed(quick_start, tmp_path):
    def wrong(x, cos, sin):
        return torch.zeros_like(x)

    (tmp_path / "suite.toml").write_text("[[grid]]\nseq = 16\n")
    rows = rope_bench.perf(
        "torch", "opencl", wrong, "triton", suite=tmp_path / "suite.toml", device="cpu", seconds=0.01
    )
    assert rows.status.tolist() == ["pass", "pass", "fail", "unsupported"]
    assert rows.time_us.notna().tolist() == [True, True, False, False]
    assert rows.timer.tolist()[:2] == ["host-clock", "opencl-events"]
    timed = rows[:2]
    assert ((timed.time_low_us <= timed.time_us) & (timed.time_us <= timed.time_high_us)).all()


def test_a_cold_sample_on_a_gpu_times_each_set_once_after_a_lead_in_of_others():
    class Recording(rope_bench.Runtime):
        kind = "gpu"

        def stopwatch(self, launches, cold, lead_in):
            asked.append((launches, lead_in))
            return super().stopwatch(launches, cold, lead_in)

    asked, subject, case = [], open_subject(TorchBackend(), "cpu", None, None), resolve({})
    subject.runtime, size = Recording(), needed_bytes(case)
    subject.runtime.cache_bytes, subject.runtime.memory_bytes = size, 48 * 10 * size
    Bench(subject, case, "cold")
    assert [(len(timed), len(lead_in), len({*timed, *lead_in})) for timed, lead_in in asked] == [
        (8, 2, 10)
    ] * 3


def test_between_other_kernels_a_launch_is_charged_what_it_adds():
    class Counting(rope_bench.Runtime):
        """Its clock takes 2 µs for the other kernel, and 5 for any launch that does not follow a launch."""

        def neighbour(self):
            return other

        def stopwatch(self, launches, cold, lead_in):
            timer, run = super().stopwatch(launches, cold, lead_in)
            ticks = sum(2 if b is other else 5 * (a is other) for a, b in pairwise([None, *launches]))
            return timer, lambda: (run(), ticks * 1e-6)[1]

    def other():
        pass

    subject = open_subject(TorchBackend(), "cpu", None, None)
    subject.runtime = Counting()
    sample = Bench(subject, resolve({}), "between").sample()
    assert (sample.kernel_us, sample.copy_us) == pytest.approx((5, 5))


def test_a_torch_function_is_timed_although_its_file_holds_a_triton_kernel(cli, kernels):
    path = kernels("""
        import triton

        @triton.jit
        def idle(x):
            pass

        def launch(x):
            idle[(1,)](x)

        def with_triton(x, cos, sin):
            launch(x)
            return right(x, cos, sin)
    """)
    backends = "-b", f"{path}:right", "-b", f"{path}:with_triton"
    cli("perf", *backends, "--case", "seq=4", "--device", "cpu", "--seconds", 0.01, "--out", "run.jsonl")
    rows = rope_bench.load_results("run.jsonl")
    assert (rows.status.tolist(), rows.interpreted.tolist()) == (["pass", "unsupported"], [False, True])
