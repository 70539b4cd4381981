import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

import rope_bench
from rope_bench._runs import track

FRAGILE = """
def rope(x, cos, sin):
    match x.shape[1]:
        case 2: ctypes.string_at(0)
        case 4: os._exit(7)
        case 6: print("waiting for a lock\\n\\n-----"); time.sleep(1000)
        case 8: raise SystemExit("enough")
        case 10: ctypes.string_at(0) if os.fork() else time.sleep(1000)
        case 12: os.kill(os.getpid(), 40)  # a real-time signal
    return right(x, cos, sin)
"""
# While the file `block` exists, it starts a process of its own at seq 10, and hangs.
BLOCKING = """
import pathlib, subprocess
here = pathlib.Path(__file__).parent
def rope(x, cos, sin):
    if x.shape[1] == 10 and (here / "block").exists():
        child = subprocess.Popen(["sleep", "1000"])
        (here / "blocked").touch()
        child.wait()
    return backwards_at_3(x, cos, sin)
"""


def test_a_segfault_an_exit_and_a_hang_each_cost_one_case(cli, kernels, lengths):
    ran = cli("verify", "-b", f"{kernels(FRAGILE)}:rope", "-s", lengths(13), "--timeout", 3, "--out", "run")
    rows = rope_bench.load_results("run").set_index("seq")
    assert ran.status == 1 and len(rows) == 13
    crashes = dict.fromkeys((2, 4, 10, 12), "crash")
    assert dict(rows.status[rows.status != "pass"]) == crashes | {6: "timeout", 8: "error"}
    assert rows.reason[6].endswith("its last output: waiting for a lock | -----")
    assert "SIGSEGV" in rows.reason[10] and "died of signal 40" in rows.reason[12]
    assert "SIGSEGV" in rows.reason[2] and "status 7" in rows.reason[4] and "enough" in rows.reason[8]


@pytest.mark.parametrize(
    ("body", "timeout", "words", "rows"),
    [("os._exit(1)", 60, "crashing", 5), ("time.sleep(1000)", 0.5, "hanging", 4)],
)
def test_a_hopeless_kernel_is_given_up_on(cli, kernels, lengths, body, timeout, words, rows, monkeypatch):
    monkeypatch.setitem(track._MOST_IN_A_ROW, "crash", 5)
    path = kernels(f"def rope(x, cos, sin): {body}")
    ran = cli(
        "verify", "-b", f"{path}:rope", "-s", lengths(40), "--timeout", timeout, "-j", 1, "--out", "run"
    )
    assert ran.status == 1 and f"given up on, as it keeps {words}" in ran.out
    assert f"{40 - rows} of its 40 cases did not run" in ran.out


def test_neither_one_long_hang_nor_known_ones_end_a_run():
    lost = track.Losses()
    statuses = ["timeout", "pass", *["xfail"] * 50, "timeout", "pass", "timeout"]
    assert [lost.add(status, 600) for status in statuses] == [""] * 54 + ["it keeps hanging"]


def test_crashes_do_not_count_towards_the_limit_on_hangs():
    lost = track.Losses()
    statuses = ["crash"] * 3 + ["timeout"] * 4
    assert [lost.add(status, 1) for status in statuses] == [""] * 6 + ["it keeps hanging"]


def test_max_failures(cli, kernels, lengths):
    ran = cli(
        "verify", "-b", f"{kernels()}:backwards_at_3", "-s", lengths(9), "--max-failures", 1, "--out", "r"
    )
    assert ran.status == 1 and "--max-failures 1" in ran.out
    assert list(rope_bench.load_results("r").status) == ["pass", "pass", "fail"]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_stopped_run_keeps_its_rows_leaves_no_process_and_resumes(cli, kernels, lengths, how, status):
    arguments = ["verify", "-b", f"{kernels(BLOCKING)}:rope", "-s", lengths(30), "-j", "2"]
    Path("block").touch()
    run = subprocess.Popen(
        [sys.executable, "-m", "rope_bench", *arguments, "--out", "my run"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_until(lambda: Path("blocked").exists() and Path("my run").read_text().count('"row"') == 29)
        family = psutil.Process(run.pid).children(recursive=True)
        second = cli(*arguments, "--out", "my run", "--resume")
    finally:
        os.killpg(run.pid, how)
    said = run.communicate(timeout=60)[0]
    assert second.status == 2 and "being written by another run" in second.err
    assert run.returncode == status and "Traceback" not in said
    assert how == signal.SIGKILL or "--out 'my run' --resume" in said
    assert len(family) >= 3
    wait_until(lambda: all(map(has_ended, family)))
    assert "interrupted after 29 cases" in cli("report", "my run").out

    Path("block").unlink()
    with Path("my run").open("a") as file:
        file.write(json.dumps({"record": "row", "backend": "cut off"})[:-4])
    assert (
        cli(*arguments, "--out", "my run", "--resume").status == cli(*arguments, "--out", "whole").status == 1
    )
    pd.testing.assert_frame_equal(*map(rope_bench.load_results, ("my run", "whole")), check_exact=True)


def test_four_shards_equal_one_whole_run(cli, kernels):
    Path("drawn.toml").write_text("[[grid]]\nsample = 13\nseq = [1, 2, 3, 4, 5, 6]\nheads = [1, 2, 3]")
    arguments = ["verify", "-b", "torch", "-b", f"{kernels()}:backwards_at_3", "-s", "drawn.toml"]
    shards = [f"shard{index}" for index in (3, 1, 4, 2)]
    for name in shards:
        cli(*arguments, "--shard", f"{name[-1]}/4", "--out", name)
    assert cli(*arguments, "--out", "whole").status == cli("report", *shards).status == 1
    whole = rope_bench.load_results("whole")
    assert set(whole.status) == {"pass", "fail"}
    pd.testing.assert_frame_equal(rope_bench.load_results(*shards), whole, check_exact=True)


def test_report_notices_a_missing_or_repeated_shard(cli, lengths):
    for index in (1, 2):
        assert (
            cli("verify", "-b", "torch", "-s", lengths(4), "--shard", f"{index}/2", "--out", index).status
            == 0
        )
    missing, repeated = cli("report", 1), cli("report", 1, 2, 2)
    assert missing.status == 2 and "shard 2/2 is missing" in missing.out
    assert repeated.status == 2 and "shard 2/2 is repeated" in repeated.out
    assert cli("report", 1, 2).status == 0


@pytest.mark.parametrize("command", ["verify", "perf"])
def test_a_worker_that_cannot_be_opened_again_blames_no_case(cli, kernels, lengths, command):
    path = kernels("""
        if os.path.exists(__file__ + ".full"):
            raise rope_bench.Unavailable("the device is full")
        def rope(x, cos, sin):
            if x.shape[1] == 2:
                open(__file__ + ".full", "w").close()
                os._exit(7)
            return right(x, cos, sin)
    """)
    ran = cli(command, "-b", f"{path}:rope", "-s", lengths(5), "--out", "run")
    assert list(rope_bench.load_results("run").status) == ["pass", "crash"] and ran.status == 1
    assert "cannot run here: the device is full" in ran.out and "3 of its 5 cases did not run" in ran.out


@pytest.mark.parametrize("name", ["rope", "Lazy"])
def test_a_tool_that_is_missed_late_is_not_the_kernels_fault(cli, kernels, name):
    path = kernels("""
        def rope(x, cos, sin): raise rope_bench.Unavailable("nvcc was not found")
        class Lazy:
            def open(self, device): return rope_bench.Profile(tensors="cpu")
            def why_unsupported(self, case): return None
            def prepare(self, job): rope(job.q, job.cos, job.sin)
    """)
    for command in (["verify", "--case", "seq=2"], ["perf", "--case", "seq=2"], ["backends"]):
        ran = cli(*command, "-b", f"{path}:{name}")
        assert ran.status == 3 and "nvcc was not found" in ran.out and "supports none" not in ran.out
