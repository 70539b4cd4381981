"""What `perf` counts and concludes. How fast anything is belongs to the benchmarks."""

import inspect
import itertools
import math
import random
import weakref
from functools import partial
from unittest.mock import Mock

import pytest
import torch

import rope_bench
from rope_backends._torch import TorchBackend
from rope_bench import Job
from rope_bench._cases.planning import Planned
from rope_bench._cases.resolve import resolve
from rope_bench._checks.subject import open_subject
from rope_bench._devices.accelerator import Accelerator
from rope_bench._devices.choosing import device_named
from rope_bench._devices.neighbours import Neighbours
from rope_bench._devices.runtime import Layer
from rope_bench._runs import timing
from rope_bench._runs.track import Task
from rope_bench._stages.operation import Operation
from rope_bench._timing.bench import Bench
from rope_bench._timing.summary import Sample, TimingSetup, is_settled, median_interval, timing_columns
from rope_bench._workers.messages import Result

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
    return [Sample(time, copy, 5.0, throttled) for time in times]


def test_sampling_goes_on_until_the_interval_is_tight():
    assert not is_settled(samples([10.0] * 5))
    assert is_settled(samples([10.0] * 12))
    assert not is_settled(samples([10.0, 11.0] * 10))


def test_figures_and_flags():
    setup = TimingSetup("cuda-graph", 30_000, ceiling=1.0)
    steady = timing_columns(setup, samples([10.0] * 12))
    assert (steady["gbps"], steady["copy_ratio"], steady["host_us"]) == (3.0, 0.9, 5.0)
    assert not (steady["noisy"] or steady["throttled"] or steady["above_ceiling"])
    assert timing_columns(setup, samples([10.0, 12.0] * 6))["noisy"]
    assert timing_columns(setup, samples([10.0] * 12, throttled=True))["throttled"]
    assert timing_columns(setup, samples([5.0] * 12))["above_ceiling"]


@pytest.mark.parametrize(("timer", "flagged"), [("cuda-graph", False), ("opencl-events", True)])
def test_a_tiny_copy_may_be_beaten_only_where_it_starts_later_than_a_kernel_can(timer, flagged):
    columns = timing_columns(TimingSetup(timer, 30_000, 1.0), [Sample(1.2, 1.55, 5.0, False)] * 12)
    assert columns["above_ceiling"] == flagged


def test_a_short_time_settles_within_hundredths_of_a_microsecond_and_has_its_floor():
    short = [Sample(time, 1.0, 5.0, False, floor_us=0.7) for time in (1.29, 1.31) * 6]
    columns = timing_columns(TimingSetup("cuda-graph", 30_000, 1.0), short)
    assert is_settled(short) and not columns["noisy"] and columns["floor_us"] == 0.7


def test_data_that_is_scaled_in_place_again_and_again_stays_in_range():
    case = resolve(
        {"dtype": "float16", "inplace": True, "source": "angles", "scaling": 'yarn{"attention_factor":2.0}'}
    )
    bench = Bench(open_subject(TorchBackend(), "cpu", None, None), case, "model")
    for _ in range(18):
        bench.sample()
        assert bench._sets._sessions[0].rig.inputs["q"].isfinite().all()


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
    kernel_and_copies = [
        (len(timed), len(lead_in), len({*timed, *lead_in})) for timed, lead_in in [*asked[:2], asked[-1]]
    ]
    assert kernel_and_copies == [(8, 2, 10)] * 3


class Graphs(Accelerator):
    """A GPU on paper. A step takes 2 µs and a timed launch 5, but only 1 right after another of its kind."""

    cache_bytes, memory_bytes, tensors = 2**20, 2**30, torch.device("cpu")

    def __init__(self):
        self.graphs, self.now = [], 0.0

    def finish(self, tensors=None):
        pass

    def captured(self, launches, keep=False, brief=False, varied=False):
        kinds = [launch.__name__ for launch in launches]
        self.graphs.append(kinds)
        # Like a real graph, it does not keep the tensors that it works on.
        held = [weakref.WeakMethod(x) if inspect.ismethod(x) else weakref.ref(x) for x in launches]

        def replay():
            for before, kind, launch in zip([None, *kinds], kinds, held, strict=False):
                launch()()
                self.now += (
                    2 if kind not in ("record", "copy", "copy_by_kernel") else 1 if kind == before else 5
                )

        return replay

    def _seconds(self, before, work, cold):
        before()
        start = self.now
        work()
        return (self.now - start) * 1e-6


@pytest.mark.parametrize("cache", ["model", "cold"])
def test_in_a_graph_a_launch_never_follows_itself_and_is_charged_what_it_adds(cache, monkeypatch):
    monkeypatch.setattr("rope_bench._timing.bench._MOST_LAYERS", 4)
    subject = open_subject(TorchBackend(), "cpu", None, None)
    subject.runtime = Graphs()
    sample = Bench(subject, resolve({}), cache).sample()
    assert (sample.kernel_us, sample.copy_us, sample.floor_us) == pytest.approx((5, 5, 5))
    assert any("produce" in graph for graph in subject.runtime.graphs) == (cache == "model")


def test_a_gpus_sample_has_tables_at_several_addresses_and_times_each_layer_alike():
    subject = open_subject(TorchBackend(), "cpu", None, None)
    subject.runtime = Graphs()
    bench = Bench(subject, resolve({"source": "position-table", "positions": "scattered"}), "model")
    assert bench.sample().kernel_us == pytest.approx(5)
    jobs = [Job(session.rig) for session in bench._sets._sessions]
    places = [(job.cos.data_ptr(), job.positions.data_ptr()) for job in jobs]
    assert [len(list(same)) for _, same in itertools.groupby(places)] == [9] * 4


def sets_of(backend, cache, **axes):
    case = resolve({"source": "position-table", "positions": "scattered", "max_position": 99, **axes})
    subject = open_subject(backend, "cpu", None, None)
    subject.runtime = rope_bench.Runtime()
    subject.runtime.cache_bytes = 24 * needed_bytes(case)
    bench = Bench(subject, case, cache)
    bench.sample()
    return [Job(session.rig) for session in bench._sets._sessions]


@pytest.mark.parametrize(
    ("cache", "shared"), [("model", {"cos", "sin", "positions", "slots"}), ("cold", set())]
)
def test_layers_share_what_a_models_do_and_nothing_else(cache, shared):
    jobs = sets_of(TorchBackend(), cache, k_heads=1, norm="head", fp8="kv", store="kv")
    own = ["q", "k", "v", "q_out", "q_weight", "k_weight", "k_scale", "v_scale", "k_cache", "v_cache"]
    counts = {
        name: len({getattr(job, name).data_ptr() for job in jobs})
        for name in (*own, "cos", "sin", "positions", "slots")
    }
    assert len(jobs) > 2 and counts == {name: 1 if name in shared else len(jobs) for name in counts}


def test_a_backends_constant_is_shared_only_if_it_is_the_same_in_every_layer():
    class WithConstants(TorchBackend):
        def prepare(self, job):
            tables.append(job.constant("table", torch.cat([job.cos, job.sin], -1)).data_ptr())
            addresses.append(int(job.constant("address", torch.tensor([job.q.data_ptr()]))))
            return super().prepare(job)

    tables, addresses = [], []
    jobs = sets_of(WithConstants(), "model")
    assert len(set(tables)) == 1 and addresses == [job.q.data_ptr() for job in jobs]


def test_outside_a_graph_the_producer_runs_just_before_each_launch_and_off_the_clock(monkeypatch):
    log = []
    monkeypatch.setattr("rope_bench._devices.runtime.perf_counter", lambda: log.append("|") or len(log))
    layers = [Layer(partial(log.append, name), partial(log.append, name.upper())) for name in "abc"]
    runtime = rope_bench.Runtime()
    runtime.cache_bytes = 64
    assert runtime.layer_stopwatch(layers[1:], layers[:1])[1]() == 4
    assert "".join(log) == "AaB|b|C|c|"


def test_a_crash_is_charged_its_own_time_and_not_that_of_the_other_backends(monkeypatch):
    clock = [0.0]

    def track(seconds, result):
        def check(worker, case):
            clock[0] += seconds
            return result

        planned = Planned(resolve({}), "grid", None)
        own = Mock(stopped="", plan=[planned], tasks=[Task(0, planned)], description=Mock(interpreted=False))
        own.checker.result = check
        return own

    monkeypatch.setattr(timing, "time", Mock(monotonic=lambda: clock[0]))
    tracks = [track(2, Result("crash")), track(100, Result("fail"))]
    timing.time_tracks(Mock(worker_count=1, seconds=0), tracks)
    assert [own.record.call_args.args[2] for own in tracks] == [2, 100]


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


@pytest.mark.parametrize(("tokens", "rows"), [(1, 16), (64, 64), (2048, 256)])
def test_a_layers_weights_meet_its_own_tokens(tokens, rows, monkeypatch):
    neighbours, log = Neighbours(torch.device("cpu"), 2**20, empty=lambda: None), []
    monkeypatch.setattr(torch, "mm", lambda x, weights, out: log.append(len(x)))
    for step in neighbours.around([Layer(list, list, tokens=tokens)], launches=True):
        step()
    assert log == [rows, 16]


@pytest.mark.parametrize(("asked", "read"), [(0, 1), (3, 3), (100, 4)])
def test_each_layer_reads_weights_of_its_own_up_to_twice_the_cache(asked, read, monkeypatch):
    """The sizes are in MiB, and the cache has 2."""
    neighbours, log = Neighbours(torch.device("cpu"), 2 * 2**20, empty=lambda: None), []
    monkeypatch.setattr(torch, "mm", lambda x, weights, out: log.append(weights))
    monkeypatch.setattr(neighbours, "_attend", partial(log.append, "attention"))
    layer = Layer(partial(log.append, "launch"), partial(log.append, "produce"), asked * 2**20)
    for step in neighbours.around([layer] * 2, launches=True):
        step()
    order = [step if isinstance(step, str) else "product" for step in log]
    assert order == ["product", "produce", "product", "launch", "attention"] * 2
    assert log[0].nbytes == log[5].nbytes == read * 2**20 and log[0].data_ptr() != log[5].data_ptr()
