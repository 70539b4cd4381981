"""Kernels that misuse their process cost neither the run nor the machine."""

import os
import resource
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

import rope_bench
from rope_bench._workers import leaks
from rope_bench._workers.worker import Log


def test_only_the_end_of_what_is_printed_is_kept():
    log = Log()
    subprocess.run([sys.executable, "-c", "print('x' * 2**25); print('last')"], stdout=log.entrance)
    assert os.fstat(log.entrance).st_size == 0
    os.close(log.entrance)
    assert log.last_lines(2) == f"{'x' * 300} | last" and len(log._tail) == 2000


@pytest.mark.parametrize("fork", ["os.fork()", "ctypes.PyDLL(None).fork()"])
def test_a_forked_child_does_not_answer_for_its_parent(cli, kernels, lengths, fork):
    path = kernels(f"""
        def rope(x, cos, sin):
            if {fork}:
                os.wait()
                return x * 0
            return right(x, cos, sin)
    """)
    assert cli("verify", "-b", f"{path}:rope", "--case", "seq=2", "--timeout", 5, "--out", "run").status == 1
    assert list(rope_bench.load_results("run").status) == ["fail"]


@pytest.fixture
def small_machine(monkeypatch):
    """As the parent sees it. Its memory is well above what a first case takes by itself."""
    monkeypatch.setattr(leaks, "_MOST_THREADS", 32)
    monkeypatch.setattr(leaks, "_KEPT_BY_MALLOC", 0)
    memory = psutil.virtual_memory()._replace(available=2**29)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(
        resource, "getrlimit", lambda what: (512 if what == resource.RLIMIT_NOFILE else -1, -1)
    )


@pytest.mark.parametrize(
    ("leak", "what"),
    [
        ("[os.open(os.devnull, os.O_RDONLY) for _ in range(20)]", "open files"),
        ("[threading.Thread(target=time.sleep, args=(99,)).start() for _ in range(4)]", "threads"),
        ("b'1' * 2**23", "GiB of memory"),
        ("b'1' * 2**26", "GiB of memory"),  # full within three cases
        ("b'1' * 200 * 2**20 if x.shape[1] == 9 else 0", "GiB of memory"),  # and within one
        ("by_length(x.shape[1])", "GiB of memory"),
    ],
)
def test_a_leak_is_the_kernels_fault(cli, kernels, lengths, small_machine, leak, what):
    path = kernels(f"""
        import functools, threading
        kept, by_length = [], functools.cache(lambda seq: b'1' * 24 * 2**20)
        def rope(x, cos, sin):
            kept.append({leak})
            return right(x, cos, sin)
    """)
    # With one worker, so that how much a process keeps does not hang on how the cases are shared out.
    both = ("-b", f"{path}:rope", "-b", f"{path}:right")
    ran = cli("verify", *both, "-s", lengths(32), "-j", 1, "--out", "run")
    rows = rope_bench.load_results("run")
    failed = rows[rows.status != "pass"]
    assert ran.status == 1 and len(rows) == 64 and set(failed.backend) == {"kernels.py:rope"}
    assert set(failed.cause) == {"state"} and all("leaks" in text and what in text for text in failed.reason)


@pytest.mark.parametrize("built_at", [[1], [9], [1, 9, 13]])
def test_a_large_cache_is_no_leak(cli, kernels, lengths, small_machine, built_at):
    path = kernels(f"""
        import functools
        table = functools.cache(lambda seq: b'1' * (2**29 // {len(built_at)}))
        def rope(x, cos, sin):
            if x.shape[1] in {built_at}:
                table(x.shape[1])
            return right(x, cos, sin)
    """)
    cli("verify", "-b", f"{path}:rope", "-s", lengths(16), "-j", 1, "--out", "run")
    assert list(rope_bench.load_results("run").status) == ["pass"] * 16


@pytest.mark.parametrize("count", range(1, 9))
def test_more_than_three_leaps_in_memory_are_a_leak(monkeypatch, count):
    held = {"memory": 0}
    monkeypatch.setattr(leaks.Gauge, "_held", lambda _: dict(held))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=count * 3 * 2**30))
    gauge = leaks.Gauge(0)
    for rise in [2**27] + [3 * 2**30] * count:  # a first case takes some by itself
        held["memory"] += rise
        shortage = gauge.shortage()
    assert shortage.leaked == (count > 3)


def test_memory_that_is_freed_or_only_awaits_collection_is_no_leak():
    def call():
        cycle = [torch.ones(2**22)]
        cycle.append(cycle)

    assert not leaks.keeps_more_each_time(call)


def test_memory_that_is_never_written_to_can_leak():
    kept = []
    assert leaks.keeps_more_each_time(lambda: kept.append(torch.empty(2**24)))


def test_a_case_that_finds_no_room_gets_a_fresh_process(cli, kernels, lengths):
    path = kernels("""
        from rope_bench._workers import service
        def full(*_, **__): raise torch.OutOfMemoryError("the device is full")
        def rope(x, cos, sin):
            if x.shape[1] == 2:
                service.run_trial = full
            return right(x, cos, sin)
    """)
    cli("verify", "-b", f"{path}:rope", "-s", lengths(4), "--out", "run")
    assert list(rope_bench.load_results("run").status) == ["pass"] * 4


def test_a_killed_fork_server_is_replaced(kernels, lengths):
    path = kernels("""
        def rope(x, cos, sin):
            if x.shape[1] == 1 and not os.path.exists(__file__ + ".killed"):
                open(__file__ + ".killed", "w").close()
                os.kill(os.getppid(), 9)
            return os._exit(1) if x.shape[1] == 2 else right(x, cos, sin)
    """)
    with pytest.warns(UserWarning, match="was killed by signal 9, so another takes its place"):
        rows = rope_bench.verify(f"{path}:rope", suite=lengths(3))
    assert list(rows.status) == ["pass", "crash", "pass"]


def test_without_isolation_a_kernel_keeps_its_folder_and_streams_to_itself(kernels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    kernels("""
        import io, sys
        os.chdir("elsewhere")
        sys.stdout = io.StringIO()
        def rope(x, cos, sin):
            assert os.getcwd().endswith("elsewhere")
            return right(x, cos, sin)
    """)
    (tmp_path / "one.toml").write_text("[[grid]]\nseq = 2")
    stdout = sys.stdout
    rows = rope_bench.verify("kernels.py:rope", suite="one.toml", isolate=False, out="run.jsonl")
    assert list(rows.status) == ["pass"] and (tmp_path.cwd(), sys.stdout) == (tmp_path, stdout)
