"""`--json`, `--perf`, and the same from Python."""

import json
import os
import runpy
from pathlib import Path

import numpy as np
import pytest

import rope_bench
from rope_bench._workers import forkserver

WORKLOAD = "batch=1 seq=8"


def stored(name="answer.json"):
    return json.loads(Path(name).read_text(), parse_constant=pytest.fail)


def test_the_standard_output_holds_only_the_object(command, kernels):
    path = kernels("""
        import atexit
        print("imported")
        atexit.register(print, "at exit")
        def loud(x, cos, sin):
            print("from Python")
            ctypes.CDLL(None).printf(b"from C")
            return backwards_at_3(x, cos, sin)
    """)
    ran = command("verify", "-b", f"{path}:loud", "--case", "seq=3", "--no-isolate", "--json", "-")
    answer = json.loads(ran.stdout)
    assert ran.returncode == answer["exit_status"] == 1
    assert answer["kernels"][0]["findings"][0]["cause"] == "direction"
    assert all(part in ran.stderr for part in ("imported", "from Python", "from C", "at exit", "FAILED"))


def test_only_what_passed_is_timed_and_every_way_gives_one_object(cli, kernels, lengths):
    path, suite = kernels(), lengths(3)
    both = "-b", f"good={path}:right", "-b", f"bad={path}:backwards_at_3", "-s", suite
    ran = cli("verify", *both, "--workload", WORKLOAD, "--out", "run.jsonl", "--json", "answer.json")
    good, bad = (answer := stored())["kernels"]
    assert ran.status == answer["exit_status"] == 1 and ran.out.startswith(answer["headline"])
    assert (good["status"], good["counts"]["passed"], len(good["times"])) == ("passed", 4, 1)
    assert (bad["status"], bad["times"], bad["notes"]) == ("failed", [], ["not timed, as it did not pass"])
    assert bad["findings"][0]["command"] in ran.out and answer["files"] == ["run.jsonl", "run-perf.jsonl"]
    assert list(rope_bench.load_results("run-perf.jsonl").time_us) == [good["times"][0]["time_us"]]

    assert cli("report", *answer["files"], "--json", "answer.json").status == 1
    assert stored()["kernels"][0] == good
    assert rope_bench.load_brief(*answer["files"]).to_json() == Path("answer.json").read_text()
    assert cli("compare", "run.jsonl", "run.jsonl", "--json", "answer.json").status == 0
    assert stored()["headline"].startswith("NO REGRESSION")
    assert "Accuracy" not in ran.out and "Accuracy" in cli("report", "run.jsonl", "--details").out


def test_an_incomplete_run_is_not_timed(quick_start, kernels, lengths):
    path = kernels("none = rope_bench.kernel(when=lambda case: case.seq > 3)(right)")
    brief = rope_bench.check(f"{path}:none", suite=lengths(2), workload=WORKLOAD, out="run.jsonl")
    assert (brief.exit_status, brief.files, brief.kernels[0].times) == (3, ["run.jsonl"], [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-b", "absent.py:f"), "no such file"),
        (("--perf", "--shard", "1/2"), "a shard cannot show"),
        (("--workload", "decoed"), "decode"),
        (("--workload", "decode", "--workload", WORKLOAD), "not both"),
        (("--perf", "--out", "taken.jsonl"), "taken-perf.jsonl"),
        (("--csv", "a", "--html", "a"), "named twice"),
        (("--sutie", "smoke"), "--sutie"),
        (("--jobs", "many"), "--jobs"),
    ],
)
def test_an_error_takes_the_place_of_an_earlier_pass(cli, flags, message):
    Path("answer.json").write_text(rope_bench.Brief(exit_status=0, headline="PASSED").to_json())
    Path("taken-perf.jsonl").write_text("rows")
    ran = cli("verify", *flags, "--json", "answer.json")
    assert ran.status == stored()["exit_status"] == 2 and message in stored()["headline"]
    assert not list(Path().glob("results/*")) and not Path("taken.jsonl").exists()


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (ZeroDivisionError, 4)])
def test_an_interruption_and_our_own_fault_are_answered_too(cli, monkeypatch, error, status):
    def stop(*_):
        raise error

    monkeypatch.setattr("rope_bench._runs.gate.execute", stop)
    assert cli("perf", "-b", "torch", "--json", "answer.json").status == stored()["exit_status"] == status


def test_no_other_file_is_replaced(cli):
    Path("config.json").write_text(config := '{"rope_theta": 10000}')
    assert cli("verify", "-b", "torch", "--json", "config.json").status == 2
    assert cli("verify", "-b", "torch", "--json", "same", "--out", "same").status == 2
    assert Path("config.json").read_text() == config and not Path("same").exists()


def test_a_recording_gives_its_rope_or_its_mistake(cli):
    x = np.random.default_rng(0).standard_normal((1, 64, 2, 16), dtype=np.float32)
    turned = (x[..., :8] + 1j * x[..., 8:]) * np.exp(1j * np.outer(range(64), 500.0 ** -(np.arange(8) / 8)))[
        :, None
    ]
    np.save("before.npy", x)
    np.save("after.npy", np.concatenate([turned.real, turned.imag], axis=-1).astype(np.float32))
    assert cli("inspect", "before.npy", "after.npy", "--json", "answer.json").status == 0
    (rope,) = stored()["kernels"][0]["ropes"]
    assert (rope["pairing"], rope["rotary_dim"], rope["base"]) == ("half", 16, pytest.approx(500))
    config = {"model_type": "llama", "hidden_size": 32, "num_attention_heads": 2, "rope_theta": 10000}
    Path("config.json").write_text(json.dumps(config))
    ran = cli("inspect", "before.npy", "after.npy", "--model", "config.json", "--json", "answer.json")
    (finding,) = stored()["kernels"][0]["findings"]
    assert ran.status == 1 and ran.out.startswith(stored()["headline"]) and len(ran.out.splitlines()) <= 20
    assert finding["count"] == 1 and "500" in finding["summary"]


def test_the_optimising_loop_keeps_a_right_version(quick_start, capsys):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "optimise.py")
    right, wrong = example["fewer_temporaries"], example["without_the_copy"]
    assert example["fastest_right"]([wrong, right]) is right
    failed, passed = capsys.readouterr().out.splitlines()
    assert "never writes" in failed and passed.endswith(" us")


def test_a_server_is_kept_only_while_it_is_like_a_new_one(monkeypatch, tmp_path):
    def server():
        with forkserver.fork_server() as started:
            return started

    monkeypatch.setattr(forkserver, "_BOOT", "import os, sys; os.read(int(sys.argv[1]), 1)")
    last = server()
    assert server() is last
    for change in (
        lambda: monkeypatch.chdir(tmp_path),
        lambda: monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "7"),
        lambda: monkeypatch.syspath_prepend(tmp_path),
    ):
        change()
        new = server()
        assert new is not last and last.closed
        last = new
    with pytest.raises(KeyboardInterrupt), forkserver.fork_server():
        raise KeyboardInterrupt
    assert last.closed


def test_timing_a_kernel_hides_none_of_its_lines_that_never_ran(quick_start, kernels, lengths):
    path = kernels("""
        def rope(x, cos, sin):
            if x.is_sparse:
                return x
            return right(x, cos, sin)
    """)
    brief = rope_bench.check(f"{path}:rope", suite=lengths(1), workload=WORKLOAD)
    [kernel] = brief.kernels
    assert kernel.times and any(gap.what.endswith("of kernels.py") for gap in kernel.gaps)


def test_a_kernel_is_timed_with_the_fixed_rope_that_it_was_verified_for(cli, kernels):
    path = kernels("""
        def rope(x):
            angles = torch.arange(x.shape[1])[:, None] * 5e5 ** (-torch.arange(8.0).double() / 8)
            return right(x, angles.cos(), angles.sin())
    """)
    stated = "--case", "head_dim=16 base=5e5"
    assert cli("verify", "-b", f"{path}:rope", *stated, "--workload", WORKLOAD, "--json", "a").status == 0
    assert "heads of 16" in stored("a")["kernels"][0]["times"][0]["workload"]


def test_what_a_kernel_in_this_process_remembers_makes_no_new_version(kernels, lengths):
    right, calls = runpy.run_path(kernels())["right"], 0

    def counting(x, cos, sin):
        nonlocal calls
        calls += 1
        return right(x, cos, sin)

    brief = rope_bench.check(counting, suite=lengths(1), workload=WORKLOAD, isolate=False)
    assert (brief.exit_status, brief.problems) == (0, [])
