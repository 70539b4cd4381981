"""Ways in which a run could pass without having tested what the user believes it did."""

import json
import re

import pytest

import rope_bench
from rope_bench._cases.coverage import not_tested
from rope_bench._cases.planning import plan
from rope_bench._cases.scope import Scope
from rope_bench._cases.suite import load_suite

SMALL = "batch=2 seq=3 heads=2"
GEMMA = {
    "model_type": "gemma3_text",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "rope_scaling": {"rope_type": "linear", "factor": 8},
}
UNSCALED = """
def rope(x, positions, base):
    pairs = x.shape[-1] // 2
    angles = positions[:, :, None, None] * base ** (-torch.arange(pairs).double() / pairs)
    u, v = x.double().chunk(2, dim=-1)
    c, s = angles.cos(), angles.sin()
    return torch.cat([u * c - v * s, u * s + v * c], -1).to(x.dtype)
"""
DECLARED = """
class Declared:
    def open(self, device):
        return rope_bench.Profile(tensors="cpu", axes={AXES})

    def why_unsupported(self, case):
        return None

    def prepare(self, job):
        return lambda: (right(job.q, job.cos, job.sin), job.k)
"""


def test_a_layer_type_with_no_supported_case_makes_the_run_incomplete(cli, kernels, tmp_path):
    (tmp_path / "gemma.json").write_text(json.dumps(GEMMA))
    ran = cli("verify", "-b", f"{kernels(UNSCALED)}:rope", "--model", "gemma.json")
    assert ran.status == 3 and "supports no case of gemma full_attention" in ran.out
    assert "no case of gemma sliding" not in ran.out


@pytest.mark.parametrize(
    ("order", "lost"), [(("scaled", "plain"), "final"), (("plain", "scaled"), "final (2)")]
)
def test_one_model_does_not_stand_in_for_another_of_its_name(cli, kernels, tmp_path, order, lost):
    llama = GEMMA | {"model_type": "llama"}
    for run, config in (("scaled", llama), ("plain", llama | {"rope_scaling": None})):
        (tmp_path / run).mkdir()
        (tmp_path / run / "final.json").write_text(json.dumps(config))
    ran = cli("verify", "-b", f"{kernels(UNSCALED)}:rope", *(f"--model={run}/final.json" for run in order))
    assert ran.status == 3 and f"supports no case of {lost}" in ran.out


def test_layer_types_that_are_alike_share_their_workloads(quick_start):
    config = GEMMA | {"rope_scaling": None, "rope_theta": 10000}
    rows = rope_bench.perf("torch", model=config, axes={"batch": 1, "seq": 1}, seconds=0.01)
    # The bare rotation, then with Gemma's norm before it, and then with the store too.
    assert rows.status.tolist() == ["pass", "pass", "pass"] and rows.norm.nunique() == 2


@pytest.mark.parametrize(
    ("arguments", "lost"),
    [
        (("-s", "smoke", "--set", "dtype=float32,float64", "--set", "k_heads=8"), "dtype=float64 k_heads=8"),
        (("--case", "source=table positions=boundary"), "positions=boundary"),
        (("--case", "rotary_dim=0.5 table_dtype=float32 output_pairing=same"), None),
    ],
)
def test_a_value_that_was_asked_for_and_not_tested_is_named(cli, kernels, arguments, lost):
    ran = cli("verify", "-b", f"{kernels()}:right", *arguments)
    assert ran.status == 0 and (f"has them: {lost}" in ran.out if lost else "not tested" not in ran.out)


@pytest.mark.parametrize(
    ("declared", "asked", "flags"),
    [
        ("dtypes=['float32']", ["-s", "decode", "--set", "batch=1"], "--set dtype=float32"),
        (
            "dtypes=['float16']",
            ["--case", "dtype=f32 source=angles"],
            "--set dtype=float16 --set source=table",
        ),
        ("dtypes=['float32'], when=lambda case: False", ["-s", "decode"], None),
    ],
)
def test_a_kernel_that_takes_no_case_is_told_the_flags_that_would_run_it(
    cli, kernels, declared, asked, flags
):
    path = kernels(f"narrow = rope_bench.kernel({declared})(right)")
    words = "perf", "-b", f"{path}:narrow", "--seconds", 0.01, *asked
    ran = cli(*words)
    assert ran.status == 3 and re.findall(r"  (--set .*) would make it run", ran.out) == [flags] * bool(flags)
    assert not flags or cli(*words, *flags.split()).status == 0


def test_resuming_says_when_nothing_ran_and_refuses_a_changed_kernel(cli, kernels):
    arguments = "verify", "-b", f"{kernels()}:right", "--case", SMALL, "--out", "run.jsonl", "--resume"
    assert cli(*arguments).status == 0
    assert (ran := cli(*arguments)).status == 0 and "already finished" in ran.err
    kernels("# edited")
    assert (ran := cli(*arguments)).status == 2 and "has changed" in ran.err


def test_a_kernel_that_is_right_only_on_its_first_call_is_not_timed(cli, kernels):
    path = kernels("""
        seen = set()
        def once(x, cos, sin):
            first = x.shape not in seen
            seen.add(x.shape)
            return right(x, cos, sin) if first else x + 0
    """)
    assert cli("perf", "-b", f"{path}:once", "--case", SMALL, "--out", "run.jsonl").status == 1
    assert rope_bench.load_results("run.jsonl").time_us.isna().all()


def test_the_gradient_of_an_in_place_kernel_keeps_its_layout(cli, kernels):
    path = kernels("""
        class Rope(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, cos, sin):
                ctx.tables = cos, -sin
                ctx.mark_dirty(x)
                return x.copy_(right(x, cos, sin))

            @staticmethod
            def backward(ctx, g):
                return right(g.as_strided(g.shape, (*g.stride()[:3], 1)), *ctx.tables), None, None

        @rope_bench.kernel(backward=True, inplace=True)
        def rope(x, cos, sin):
            return Rope.apply(x, cos, sin)
    """)
    cases = ["backward=true layout=contiguous,strided inplace=false", "context=autograd inplace=true"]
    cli("verify", "-b", f"{path}:rope", "--case", cases[0], "--case", cases[1], "--out", "run.jsonl")
    assert rope_bench.load_results("run.jsonl").status.tolist() == ["pass", "fail", "pass"]


@pytest.mark.parametrize(("body", "status"), [("-sin if x.requires_grad else sin", 1), ("sin", 0)])
def test_the_forward_pass_of_training_is_judged(cli, kernels, body, status):
    source = f"@rope_bench.kernel(backward=True)\ndef rope(x, cos, sin): return right(x, cos, {body})"
    ran = cli("verify", "-b", f"{kernels(source)}:rope", "--case", f"{SMALL} context=plain,autograd")
    assert ran.status == status and ("under autograd" in ran.out) == ("direction" in ran.out) == bool(status)


def test_declared_axes_are_respelled_or_refused(cli, kernels):
    path = kernels(DECLARED.replace("AXES", '"dtype": ["bf16"]'))
    assert cli("verify", "-b", f"{path}:Declared", "--case", "dtype=bfloat16").status == 0
    kernels(DECLARED.replace("AXES", '"dtypes": []'))
    ran = cli("verify", "-b", f"{path}:Declared", "-s", "smoke")
    assert ran.status == 2 and "did you mean 'dtype'" in ran.err


def test_the_module_beside_a_kernel_wins_over_an_installed_one(cli, kernels):
    path = kernels(
        "from iniconfig import SIGN\ndef rope(x, cos, sin): return right(x, cos, SIGN * sin)", "mine.py"
    )
    path.with_name("iniconfig.py").write_text("SIGN = -1")
    assert cli("verify", "-b", f"{path}:rope", "--case", SMALL).status == 1


def test_running_out_of_memory_on_a_small_case_is_the_kernels_error(cli, kernels):
    path = kernels("def greedy(x, cos, sin): raise MemoryError")
    cli("verify", "-b", f"{path}:greedy", "--case", SMALL, "--out", "run.jsonl")
    assert rope_bench.load_results("run.jsonl").status.tolist() == ["error"]


def test_compare_does_not_pass_an_interrupted_run(cli, lengths, tmp_path):
    cli("verify", "-b", "torch", "-s", lengths(4), "--out", "old.jsonl")
    (tmp_path / "new.jsonl").write_text("".join((tmp_path / "old.jsonl").read_text().splitlines(True)[:4]))
    assert (ran := cli("compare", "old.jsonl", "new.jsonl")).status == 3 and "INCOMPLETE" in ran.out


def test_what_a_narrowed_run_leaves_out_is_named(cli):
    ran = cli("verify", "-b", "torch", "--case", "dtype=float32")
    assert "bfloat16, float16 and float64 inputs" in " ".join(ran.out.split())


def test_a_kernel_without_k_is_told_that_no_cache_was_tested():
    grids, scope = load_suite("chains").grids, Scope("cpu", {}, False, lambda _: None)
    assert ("not declared", "cache store") in not_tested(grids, [], scope)


def test_a_kind_of_scaling_that_never_ran_is_named():
    grids = load_suite("standard").grids
    scope = Scope(
        "cpu", {"scaling": ("none", "linear", "dynamic", "longrope", "llama3")}, True, lambda _: None
    )
    gaps = list(not_tested(grids, plan(grids[:1], scope), scope))
    assert ("not declared", "yarn scaling") in gaps and ("left out of this run", "linear scaling") in gaps
