import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rope_bench

pytestmark = pytest.mark.gpu
EXAMPLES = Path(__file__).parents[2] / "examples"
FIXTURES = Path(__file__).parents[1] / "fixtures"


def assert_all_pass(rows):
    assert len(rows) and rows[rows.status != "pass"][["backend", "case", "reason"]].values.tolist() == []


def test_our_kernels_pass_with_enough_work_for_their_widest_paths():
    assert_all_pass(rope_bench.verify("cuda", "triton", "opencl", suite="smoke", axes={"seq": 515}))


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_every_form_of_the_fused_kernels_passes(backend):
    assert_all_pass(rope_bench.verify(backend, suite=FIXTURES / "fused-paths.toml"))


def test_heads_that_are_no_whole_vectors_pass_with_many_tokens():
    assert_all_pass(rope_bench.verify("cuda", suite=FIXTURES / "narrow-paths.toml"))


def test_attention_passes_in_torch_and_in_triton():
    assert_all_pass(rope_bench.verify("torch", f"{EXAMPLES}/attention_kernel.py:attend", suite="attention"))


def test_the_cuda_example_passes():
    assert_all_pass(rope_bench.verify(f"{EXAMPLES}/cuda_kernel.py:rope"))


@pytest.mark.nvcc
def test_the_cu_example_passes_and_is_timed_from_a_graph(tmp_path):
    example = f"{EXAMPLES}/cuda_kernel.cu:my_rope"
    assert_all_pass(rows := rope_bench.verify(example))
    assert set(rows.dtype) == {"float32", "float16", "bfloat16"}
    (tmp_path / "suite.toml").write_text("[[grid]]\nseq = [1, 4096]\nheads = 32\n")
    assert_all_pass(rows := rope_bench.perf(example, suite=tmp_path / "suite.toml", seconds=0.05))
    assert set(rows.timer) == {"cuda-graph"} and (rows.time_us > 0).all()


@pytest.mark.nvcc
def test_a_cu_kernel_that_ignores_its_stream_fails(tmp_path):
    source = (EXAMPLES / "cuda_kernel.cu").read_text().replace("256, 0, stream>>>", "256>>>")
    (tmp_path / "default_stream.cu").write_text(source)
    rows = rope_bench.verify(f"{tmp_path}/default_stream.cu:my_rope", suite="smoke")
    assert "fail" in set(rows.status)


def test_the_old_entry_point_passes_in_every_dtype():
    rows = rope_bench.verify("rotary-emb:rope_backends.cuda", suite="smoke")
    assert_all_pass(rows)
    assert "float64" in set(rows.dtype)


def test_the_old_entry_point_refuses_tables_that_do_not_broadcast():
    from rope_backends.cuda import apply_rotary

    x, table = torch.zeros(2, 3, 4, device="cuda"), torch.zeros(2, 4, device="cuda")
    with pytest.raises(ValueError, match="does not broadcast"):
        apply_rotary(x, x, table, table, x.clone(), x.clone(), False)


@pytest.mark.parametrize("example", ["llama.py", "qwen3.py"])
def test_the_cuda_kernels_serve_a_model(example):
    done = subprocess.run([sys.executable, EXAMPLES / example], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_sticky_error_costs_one_case(tmp_path):
    (tmp_path / "sticky.py").write_text(
        "import torch\n"
        "def rope(x, cos, sin):\n"
        "    torch._assert_async(torch.tensor(x.shape[1] != 2, device='cuda'))\n"
        "    c, s = cos[:, None], sin[:, None]\n"
        "    u, v = x.chunk(2, dim=-1)\n"
        "    return torch.cat([u * c - v * s, u * s + v * c], dim=-1)\n"
    )
    (tmp_path / "suite.toml").write_text("[[grid]]\nseq = [1, 2, 3]\n")
    rows = rope_bench.verify(f"{tmp_path}/sticky.py:rope", suite=tmp_path / "suite.toml")
    assert rows.status.tolist() == ["pass", "crash", "pass"]


def test_an_error_that_a_kernel_leaves_behind_is_not_blamed_on_the_next_call(tmp_path):
    (tmp_path / "refusing.py").write_text(
        "import torch\n"
        "def rope(x, cos, sin):\n"
        "    torch.cuda.cudart().cudaHostRegister(0, 0, 0)\n"
        "    raise ValueError('refused')\n"
    )
    (tmp_path / "suite.toml").write_text("[[grid]]\nseq = 3\n")
    rows = rope_bench.verify(f"{tmp_path}/refusing.py:rope", suite=tmp_path / "suite.toml")
    assert list(rows.status) == ["error"] and "refused" in rows.reason[0] and "CUDA" not in rows.reason[0]


def test_a_kernel_that_waits_for_the_device_is_timed_by_events(tmp_path):
    (tmp_path / "waits.py").write_text(
        "import torch\n"
        "def free(x, cos, sin):\n"
        "    c, s = cos[:, None], sin[:, None]\n"
        "    u, v = x.chunk(2, dim=-1)\n"
        "    return torch.cat([u * c - v * s, u * s + v * c], dim=-1)\n"
        "def reads(x, cos, sin):\n"
        "    float(cos[0, 0])\n"
        "    return free(x, cos, sin)\n"
        "def synchronises(x, cos, sin):\n"
        "    torch.cuda.synchronize()\n"
        "    return free(x, cos, sin)\n"
    )
    (tmp_path / "suite.toml").write_text("[[grid]]\nseq = [4096, 4097]\nheads = 32\n")
    kernels = [f"{tmp_path}/waits.py:{name}" for name in ("free", "reads", "synchronises")]
    rows = rope_bench.perf(*kernels, suite=tmp_path / "suite.toml", seconds=0.05)
    assert_all_pass(rows)
    assert rows.timer.tolist() == ["cuda-graph"] * 2 + ["cuda-events"] * 4


@pytest.mark.parametrize("cache", ["model", "cold"])
def test_a_backward_pass_that_frees_what_it_saved_is_timed_by_events(cache, tmp_path):
    (tmp_path / "once.py").write_text(
        "import torch\n"
        "def turn(x, cos, sin):\n"
        "    c, s, (u, v) = cos[:, None], sin[:, None], x.chunk(2, dim=-1)\n"
        "    return torch.cat([u * c - v * s, u * s + v * c], dim=-1)\n"
        "class Once(torch.autograd.Function):\n"
        "    @staticmethod\n"
        "    def forward(ctx, x, cos, sin):\n"
        "        ctx.tables = [(cos, -sin)]\n"
        "        return turn(x, cos, sin)\n"
        "    @staticmethod\n"
        "    def backward(ctx, gradient):\n"
        "        return turn(gradient, *ctx.tables.pop()), None, None\n"
        "def rope(x, cos, sin):\n"
        "    return Once.apply(x, cos, sin)\n"
    )
    (tmp_path / "suite.toml").write_text("[[grid]]\nseq = 1024\nbackward = true\n")
    kernel = f"{tmp_path}/once.py:rope"
    assert_all_pass(rows := rope_bench.perf(kernel, suite=tmp_path / "suite.toml", cache=cache, seconds=0.05))
    assert rows.timer.tolist() == ["cuda-events"]


def test_a_kernel_that_keeps_only_its_latest_table_is_timed_from_a_graph(tmp_path):
    (tmp_path / "latest.py").write_text(
        "import functools, rope_bench, torch\n"
        "@functools.lru_cache(1)\n"
        "def packed(cos, sin):\n"
        "    return torch.stack([cos, sin])[:, :, None]\n"
        "@rope_bench.kernel(assumes=['constant-tables'])\n"
        "def rope(x, cos, sin):\n"
        "    (c, s), (u, v) = packed(cos, sin), x.chunk(2, dim=-1)\n"
        "    return torch.cat([u * c - v * s, u * s + v * c], dim=-1)\n"
    )
    (tmp_path / "suite.toml").write_text("[[grid]]\nseq = 16\n")
    rows = rope_bench.perf(f"{tmp_path}/latest.py:rope", suite=tmp_path / "suite.toml", seconds=0.05)
    assert_all_pass(rows)
    assert rows.timer.tolist() == ["cuda-graph"]


def test_a_sticky_error_without_isolation_is_a_crash_and_no_traceback(command, tmp_path):
    (tmp_path / "sticky.py").write_text(
        "import torch\ndef rope(x, cos, sin):\n    torch._assert_async(torch.tensor(False, device='cuda'))\n"
    )
    done = command("verify", "-b", "sticky.py:rope", "--case", "seq=1,2", "--no-isolate")
    assert done.returncode == 1 and "2 crashed" in done.stdout and "Traceback" not in done.stderr


def test_a_remembered_triton_launch_takes_new_tensors():
    from rope_backends import cuda, triton

    table = torch.rand(5, 32, device="cuda")
    for cos, sin in ((table, table), (table.cos(), table.sin())):
        q, k = torch.randn(2, 2, 5, 3, 64, device="cuda")
        expected = cuda.rotate(q, k, cos, sin)
        triton.rotate_(q, k, cos, sin)
        torch.testing.assert_close((q, k), expected)
    with pytest.raises(ValueError, match="same memory"):
        triton.rotate_(q, q, cos, sin)


@pytest.mark.parametrize(
    ("fault", "twin", "words"),
    [
        ("rows-left-out-of-graph", "rows-cached-by-version", "replayed from a graph"),
        ("stream-not-joined", "stream-joined", "another stream"),
        ("triton-never-waits", "triton-waits", "dependent launch"),
        ("triton-default-stream", "triton", "still being made"),
    ],
)
def test_a_fault_of_graphs_or_streams_is_named_and_its_twin_passes(fault, twin, words, tmp_path):
    (tmp_path / "suite.toml").write_text('[[grid]]\ncontext = "busy-stream"\nprefer.positions = "scattered"')
    rows = rope_bench.verify(f"fault:{fault}", f"fault:{twin}", suite=tmp_path / "suite.toml")
    assert rows.status.tolist() == ["fail", "pass"] and words in rows.reason[0]


@pytest.mark.parametrize("cache", ["model", "cold"])
def test_few_tokens_are_timed_from_a_graph_and_never_under_the_floor(cache, tmp_path):
    (tmp_path / "suite.toml").write_text(
        '[[grid]]\nseq = 1\nheads = 32\nk_heads = 8\nhead_dim = 128\ninplace = true\nstore = ["none", "kv"]\n'
    )
    rows = rope_bench.perf("cuda", "triton", suite=tmp_path / "suite.toml", cache=cache, seconds=0.05)
    assert_all_pass(rows)
    assert set(rows.timer) == {"cuda-graph"} and (rows.time_us > rows.floor_us).all()


def test_a_kernel_that_leaves_its_work_out_of_some_layers_gets_no_time(tmp_path):
    (tmp_path / "tiring.py").write_text(
        "import rope_bench, torch\n"
        "captured = []\n"
        "def turn(x, cos, sin):\n"
        "    c, s, (u, v) = cos[:, None], sin[:, None], x.chunk(2, dim=-1)\n"
        "    x.copy_(torch.cat([u * c - v * s, u * s + v * c], dim=-1))\n"
        "right = rope_bench.kernel(inplace=True)(turn)\n"
        "@rope_bench.kernel(inplace=True)\n"
        "def tires(x, cos, sin):\n"
        "    captured.append(torch.cuda.is_current_stream_capturing())\n"
        "    if not captured[-1] or sum(captured) < 16:\n"
        "        turn(x, cos, sin)\n"
    )
    (tmp_path / "suite.toml").write_text("[[grid]]\nseq = 1024\n")
    kernels = [f"{tmp_path}/tiring.py:{name}" for name in ("right", "tires")]
    rows = rope_bench.perf(*kernels, suite=tmp_path / "suite.toml", seconds=0.05)
    assert rows.status.tolist() == ["pass", "fail"] and rows.time_us.isna().tolist() == [False, True]
