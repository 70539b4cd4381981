"""Optional parameters, backward passes, live keys and a model's needs are tested unasked."""

import json
import shlex
from pathlib import Path

import pytest

import rope_bench
from rope_bench._bindings.declaration import Declaration
from rope_bench._bindings.function import named_in
from rope_bench._bindings.variants import variants_of
from rope_bench._cases.planning import plan
from rope_bench._cases.positions import sequence_lengths
from rope_bench._cases.suite import load_suite
from rope_bench._checks.subject import open_subject
from rope_bench._results.reading import read_run

TURN = """
    def turn(x, c, s):
        p, c, s = c.shape[-1], c.float(), s.float()
        u, v = x[..., :p].float(), x[..., p : 2 * p].float()
        return torch.cat([(u * c - v * s).to(x.dtype), (u * s + v * c).to(x.dtype), x[..., 2 * p :]], -1)

    def placed(x, cos, sin, positions):
        return turn(x, cos[positions][:, :, None], sin[positions][:, :, None])

    def by_base(x, positions, base):
        theta = positions[..., None, None] * base ** (-torch.arange(0, x.shape[3], 2).double() / x.shape[3])
        return turn(x, theta.cos(), theta.sin())
"""


def findings(cli, *arguments):
    ran = cli("verify", *arguments, "--out", "findings.jsonl")
    return ran, read_run(Path("findings.jsonl")).findings


@pytest.mark.parametrize(
    ("function", "omitted", "untested"),
    [
        (lambda x, cos, sin, offsets=None, interleaved=False: 0, ["", "offsets"], []),
        (
            lambda q, k, cos, sin, q_weight=None, k_weight=None, eps=1e-6: 0,
            ["eps+k_weight+q_weight", ""],
            [],
        ),
        (
            lambda x, cos, sin, positions=None, offsets=None: 0,
            ["offsets", "positions", "offsets+positions"],
            [],
        ),
        (lambda x, cos, sin, positions, offsets=None: 0, [""], ["offsets"]),
        (lambda x, cos, sin, eps=1e-6, v=None, block=8: 0, [""], ["eps", "v", "block"]),
        (lambda x, cos=None, sin=None, inv_freq=None: 0, ["inv_freq", "cos+sin"], []),
        (lambda x, cos, sin, magnitude=1.0: 0, [""], ["magnitude"]),
    ],
)
def test_the_ways_of_calling_a_function(function, omitted, untested):
    signatures, never = variants_of(named_in(function), Declaration())
    assert (list(signatures), never) == (omitted, untested)


@pytest.mark.parametrize(
    ("fault", "condition"),
    [("optional-offsets-ignored", "positions"), ("no-offsets-start-early", "offsets is left out")],
)
def test_a_function_runs_with_an_optional_parameter_and_without_it(cli, fault, condition):
    ran, [finding] = findings(cli, "-b", f"fault:{fault}", "-s", "smoke")
    assert ran.status == 1 and finding.cause == "position" and condition in finding.condition
    assert cli(*shlex.split(finding.command)[1:]).status == 1


BACKWARDS = """
    class Turn(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, cos, sin):
            ctx.save_for_backward(cos, sin)
            return right(x, cos, sin)

    class Wrong(Turn):
        @staticmethod
        def backward(ctx, gradient):
            return right(gradient, *ctx.saved_tensors), None, None

    @torch.library.custom_op("offers::rope", mutates_args=())
    def op(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        return right(x, cos, sin)

    def forward_only(x, cos, sin):
        return Turn.apply(x, cos, sin)

    def unregistered(x, cos, sin):
        return op(x, cos, sin)

    def wrong(x, cos, sin):
        return Wrong.apply(x, cos, sin) if x.dtype == torch.bfloat16 else right(x, cos, sin)

    declined = rope_bench.kernel(backward=False)(wrong)

    def wrong_at_one_length(x, cos, sin):
        return Wrong.apply(x, cos, sin) if x.shape[1] == 77 else right(x, cos, sin)

    @torch.compile(backend="aot_eager", dynamic=True)
    def compiled(x, cos, sin):
        return Wrong.apply(x, cos, sin)

    def wrong_in_training(x, cos, sin):
        return right(x, cos, -sin if x.requires_grad else sin)

    def refuses_training(x, cos, sin):
        x[:0, :0].to(torch.float32).numpy()
        return right(x, cos, sin)
"""


@pytest.mark.parametrize(
    ("name", "status"),
    [("right", 0), ("forward_only", 0), ("unregistered", 0), ("wrong", 1), ("declined", 0)],
)
def test_a_backward_pass_is_judged_if_it_is_hand_written(cli, kernels, name, status):
    ran = cli("verify", "-b", f"{kernels(BACKWARDS)}:{name}", "-s", "smoke", "--out", "run.jsonl")
    assert ran.status == status and rope_bench.load_results("run.jsonl").backward.any() == bool(status)
    assert ("backward=False" in ran.out) == (name == "declined")


@pytest.mark.parametrize(
    ("name", "case", "status"),
    [
        ("wrong_at_one_length", "seq=77 backward=true", 1),
        ("compiled", "seq=5 backward=true", 1),
        ("wrong_in_training", "seq=5 context=autograd", 1),
        ("refuses_training", "seq=5 context=plain,autograd", 0),
    ],
)
def test_a_path_that_only_training_takes_is_judged(cli, kernels, name, case, status):
    ran = cli("verify", "-b", f"{kernels(BACKWARDS)}:{name}", "--case", case)
    assert ran.status == status and ("direction" in ran.out) == bool(status), ran.out


def test_an_optional_store_may_return_the_keys_too(cli, kernels):
    source = """
    def rope(q, k, cos, sin, k_cache=None, slots=None):
        q, k = right(q, cos, sin), right(k, cos, sin)
        if k_cache is not None:
            live, page = slots >= 0, k_cache.shape[1]
            k_cache[slots[live] // page, slots[live] % page] = k.flatten(0, 1)[live]
        return q, k
    """
    assert cli("verify", "-b", f"{kernels(source)}:rope", "--case", "k_heads=2 store=none,k").status == 0


def test_a_compiled_function_stays_compiled_however_many_graphs_it_needs(cli, kernels):
    source = 'rope = torch.compile(right, backend="eager", fullgraph=True, dynamic=False)'
    lengths = ",".join(map(str, range(2, 14)))
    assert cli("verify", "-b", f"{kernels(source)}:rope", "--case", f"seq={lengths}", "-j", "1").status == 0


def test_a_backward_pass_may_save_its_offsets(cli):
    case = "backward=true positions=offset source=position-table"
    assert cli("verify", "-b", "fault:saves-its-offsets", "--case", case).status == 0


@pytest.mark.parametrize(
    ("fault", "context", "words"),
    [
        ("frozen-weight-left-out", "frozen-weights", "does not apply the weight"),
        ("keys-frozen-with-queries", "one-gradient", "no gradient reaches"),
    ],
)
def test_gradients_must_be_right_whichever_inputs_are_frozen(cli, fault, context, words):
    case = f"k_heads=2 norm=head backward=true context={context}"
    ran = cli("verify", "-b", f"fault:{fault}", "--case", case)
    assert ran.status == 1 and words in " ".join(ran.out.split()), ran.out
    assert cli("verify", "-b", "fault:sum-in-any-order", "--case", case).status == 0


def test_a_backward_pass_in_place_gets_its_gradient_anew_for_each_input(cli, kernels):
    source = """
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, cos, sin):
            ctx.tables = cos, -sin
            ctx.mark_dirty(q, k)
            return tuple(x.copy_(right(x, cos, sin)) for x in (q, k))

        @staticmethod
        def backward(ctx, *gradients):
            return *(g.copy_(right(g, *ctx.tables)) for g in gradients), None, None

    @rope_bench.kernel(inplace=True)
    def rope(q, k, cos, sin):
        return Both.apply(q, k, cos, sin)
    """
    ran = cli(
        "verify", "-b", f"{kernels(source)}:rope", "--case", "k_heads=2 backward=true context=one-gradient"
    )
    assert ran.status == 0, ran.out


@pytest.mark.parametrize(("sine", "status"), [("sin", 0), ("sin if is_first_run() else -sin", 1)])
def test_a_reentrant_checkpoint_has_its_gradient_judged(cli, kernels, sine, status):
    source = f"""
    from torch.utils.checkpoint import checkpoint

    def is_first_run():
        return not torch.is_grad_enabled()

    def rope(x, cos, sin):
        return checkpoint(lambda x: right(x, cos, {sine}), x, use_reentrant=True)
    """
    ran = cli("verify", "-b", f"{kernels(source)}:rope", "--case", "backward=true")
    assert ran.status == status and ("direction" in ran.out) == bool(status), ran.out


BOTH = """
class Both(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, cos, sin):
        ctx.set_materialize_grads(False)
        ctx.tables = cos, -sin
        return right(q, cos, sin), right(k, cos, sin)

    @staticmethod
    def backward(ctx, *gradients):
        tables = ctx.tables
        {}
        return *(None if g is None else right(g, *tables) for g in gradients), None, None

def rope(q, k, cos, sin):
    return Both.apply(q, k, cos, sin)
"""


@pytest.mark.parametrize(
    ("line", "status"),
    [("pass", 0), ("del ctx.tables", 0), ("if any(g is None for g in gradients): return (None,) * 4", 1)],
)
def test_a_backward_pass_may_free_its_tables_but_must_serve_one_result_alone(cli, kernels, line, status):
    case = "k_heads=2 backward=true context=plain,one-gradient"
    assert cli("verify", "-b", f"{kernels(BOTH.format(line))}:rope", "--case", case).status == status


def test_a_ragged_batch_may_start_with_its_mean_length():
    lengths = sequence_lengths(rope_bench.Case(batch=1, seq=36, positions="ragged"))
    assert lengths.sum() == 36 and lengths[0] == lengths.mean() and len(set(lengths)) > 1


def test_a_chain_that_has_no_gradient_does_not_offer_one(cli, kernels):
    source = """
    def rope(q, k, cos, sin, k_cache, slots):
        live, page = slots >= 0, k_cache.shape[1]
        k_cache[slots[live] // page, slots[live] % page] = right(k, cos, sin).flatten(0, 1)[live]
        return right(q, cos, sin)
    """
    assert (
        cli("verify", "-b", f"{kernels(source)}:rope", "--case", "k_heads=2", "--json", "a.json").status == 0
    )
    gaps = json.loads(Path("a.json").read_text())["kernels"][0]["gaps"]
    assert [gap["why"] for gap in gaps if "backward pass" in gap["what"]] == ["not offered by the kernel"]


def test_live_keys_must_turn_unless_it_declares_otherwise(cli):
    ran, [finding] = findings(cli, "-b", "fault:live-keys-not-rotated", "-s", "smoke")
    assert ran.status == 1 and finding.cause == "cache" and "in the tensor k what it held" in finding.summary


@pytest.mark.parametrize("store", ["none", "k"])
def test_keys_that_go_to_the_cache_alone_are_a_gap_only_beside_a_store(cli, kernels, store):
    source = """
    @rope_bench.kernel(inplace=True, keys="cache")
    def rope(q, k, cos, sin, k_cache=None, slots=None):
        q.copy_(right(q, cos, sin))
        k.copy_(right(k, cos, sin))
        if k_cache is not None:
            live, page = slots >= 0, k_cache.shape[1]
            k_cache[slots[live] // page, slots[live] % page] = k.flatten(0, 1)[live]
    """
    ran = cli("verify", "-b", f"{kernels(source)}:rope", "--case", f"k_heads=2 store={store}")
    assert ran.status == 0 and ('keys="cache"' in ran.out) == (store == "k")


def test_a_backend_is_told_what_to_assume(cli):
    _, [finding] = findings(cli, "-b", "fault:positions-copied-in-prepare", "-s", "smoke")
    assert finding.declaration == 'rope_bench.Profile(..., assumes=["constant-positions"])'


@pytest.mark.parametrize(
    ("axes", "column", "values"),
    [
        ({"sections": ("none", "blocked")}, "sections", {"none", "blocked"}),
        ({"head_dim": 64}, "head_dim", {"64"}),
        ({"rotary_dim": ["all"], "head_dim": range(20, 21)}, "rotary_dim", {"20"}),
    ],
)
def test_a_backends_axes_are_spelled_as_a_suites(axes, column, values):
    class Declining:
        def open(self, device):
            return rope_bench.Profile(tensors="cpu", axes=axes)

        def why_unsupported(self, case):
            return ""

    scope = open_subject(Declining(), "cpu", None, None).scope
    planned = plan(load_suite("smoke").grids, scope)
    assert {str(getattr(one.case, column)).partition(":")[0] for one in planned} == values


MODEL = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": 2048}
DYNAMIC = {"rope_scaling": {"type": "dynamic", "factor": 4.0}}
AXES = {
    "model_type": "qwen2_5_vl_text",
    "num_key_value_heads": 2,
    "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
}
NARROWED = """
    decodes = rope_bench.kernel(when=lambda case: case.seq == 1)(placed)
    prefills = rope_bench.kernel(when=lambda case: case.seq > 1)(placed)
    short = rope_bench.kernel(when=lambda case: case.seq < 100)(placed)
    near = rope_bench.kernel(when=lambda case: case.max_position < 1000)(placed)
    medium = rope_bench.kernel(when=lambda case: case.seq <= 1024)(placed)
    alone = rope_bench.kernel(when=lambda case: case.batch == 1)(placed)
    early = rope_bench.kernel(when=lambda case: case.seq > 1 or case.max_position < 100)(placed)

"""


@pytest.mark.parametrize(
    ("name", "config", "narrowing", "lacking"),
    [
        ("placed", {}, "", ""),
        ("right", {}, "", ""),
        ("decodes", {}, "", "prefill (outside its `when`)"),
        ("decodes", {}, "--set seq=1", ""),
        ("prefills", {}, "", "decoding"),
        ("short", {}, "", "long prompts"),
        ("near", {}, "", "positions up to 2,047"),
        ("medium", {}, "", "prompts of 2,048 tokens"),
        ("alone", {}, "", "batches"),
        ("early", {}, "", "decoding"),
        ("by_base", DYNAMIC, "", "positions up to 8,191, with dynamic scaling (makes unscaled frequencies)"),
        ("placed", AXES, "", "several position axes"),
        ("placed", AXES, "--set sections=none", ""),
    ],
)
def test_a_kernel_cannot_narrow_what_a_model_needs(cli, kernels, tmp_path, name, config, narrowing, lacking):
    (tmp_path / "m.json").write_text(json.dumps(MODEL | config))
    ran = cli("verify", "-b", f"{kernels(TURN + NARROWED)}:{name}", "--model", "m.json", *narrowing.split())
    assert ran.status == (3 if lacking else 0), ran.out
    assert not lacking or f"m's {lacking}" in " ".join(ran.out.split())


def test_a_run_that_stops_early_does_not_list_all_that_the_model_needs(cli, kernels, tmp_path):
    (tmp_path / "m.json").write_text(json.dumps(MODEL))
    path = kernels("def rope(x, cos, sin, positions):\n    return x.clone()")
    ran = cli("verify", "-b", f"{path}:rope", "--model", "m.json", "--max-failures", 1)
    assert ran.status == 1 and "stopped early" in ran.out and "judged on no case" not in ran.out


def test_a_diagnosis_stays_with_the_base_that_a_kernel_was_made_for(cli, kernels):
    source = """
    ROUNDED = (1e6 ** -(torch.arange(16) / 16)).bfloat16().float()

    def rope(x, positions, base):
        theta = positions[..., None, None] * ROUNDED
        return turn(x, theta.cos(), theta.sin())
    """
    case = "base=1e6 source=angles positions=scattered"
    _, [finding] = findings(cli, "-b", f"{kernels(TURN + source)}:rope", "--case", case)
    assert finding.cause == "angle-precision" and "base=1000000" in finding.command


def test_angles_in_16_bits_are_not_called_rounding(cli, kernels):
    source = """
    def rope(x, base):
        frequencies = (base ** (-torch.arange(0, x.shape[3], 2) / x.shape[3])).to(x.dtype)
        theta = (torch.arange(x.shape[1]).to(x.dtype)[:, None] * frequencies)[:, None]
        u, v = x.chunk(2, -1)
        return torch.cat([u * theta.cos() - v * theta.sin(), u * theta.sin() + v * theta.cos()], -1)
    """
    _, [finding] = findings(cli, "-b", f"{kernels(source)}:rope", "-s", "smoke", "--device", "cpu")
    assert (finding.cause, finding.declaration) == ("angle-precision", "")


def test_a_case_past_the_end_of_its_bound_is_no_pass(cli, kernels):
    path, far = kernels(TURN), "source=angles positions=upper max_position=1000,2000000000"
    ran = cli("verify", "-b", f"{path}:by_base", "--case", far, "--out", "run.jsonl")
    assert rope_bench.load_results("run.jsonl").status.tolist() == ["pass", "unsupported"]
    assert "held to their bound up to position 1,000," in ran.out
    ran = cli("verify", "-b", f"{path}:by_base", "--case", far, "--angles", "exact")
    assert "PASSED: 2 of 2" in ran.out


def test_a_device_that_is_lost_in_the_first_call_without_isolation_is_a_crash(command, kernels):
    source = """
    from rope_bench._devices.choosing import device_named

    def stuck(device):
        raise torch.AcceleratorError("device-side assert triggered")

    def rope(x, cos, sin):
        type(device_named("cpu")).finish = stuck
    """
    done = command("verify", "-b", f"{kernels(source)}:rope", "--case", "seq=1,2", "--no-isolate")
    assert done.returncode == 1 and "2 crashed" in done.stdout and "Traceback" not in done.stderr


_AS_CALLED = """
def keyed_by_version(x, cos, sin):
    x._version
    return right(x, cos, sin)

def needs_its_k(q, cos, sin, k=None):
    return right(q, cos, sin), right(k, cos, sin)

def does_without_k(q, cos, sin, k=None):
    return right(q, cos, sin), None if k is None else right(k, cos, sin)

def offsets_taken_for_dense(x, cos, sin, offsets):
    rows = zip(x, offsets.as_strided(offsets.shape, (1,)).tolist())
    return torch.cat([right(row[None], cos[start:], sin[start:]) for row, start in rows])
"""


@pytest.mark.parametrize(
    ("name", "case", "words"),
    [
        ("keyed_by_version", "context=inference", "Inference tensors do not track version"),
        ("needs_its_k", "omitted=k", "'NoneType' object has no attribute"),
        ("does_without_k", "omitted=k", "PASSED"),
        ("offsets_taken_for_dense", "positions=offset arguments=sliced-positions", "assumes dense-positions"),
    ],
)
def test_a_function_is_called_as_models_call_it(cli, kernels, name, case, words):
    assert words in cli("verify", "-b", f"{kernels(_AS_CALLED)}:{name}", "--case", case).out


@pytest.mark.parametrize(("restored", "words"), [(["x"], "PASSED"), ([], "needs restore_value")])
def test_an_autotuner_in_place_must_restore_its_tensor(cli, kernels, restored, words):
    path = kernels(
        f"""
        import triton
        import triton.language as tl

        configs = [triton.Config({{"N": n}}) for n in (512, 1024)]

        @triton.autotune(configs, key=["count"], restore_value={restored})
        @triton.jit
        def _negate(x, count, N: tl.constexpr):
            at = tl.program_id(0) * N + tl.arange(0, N)
            tl.store(x + at, -tl.load(x + at, at < count), at < count)

        @rope_bench.kernel(inplace=True)
        def rope(x, cos, sin):
            blocks = lambda meta: (triton.cdiv(x.numel(), meta["N"]),)
            _negate[blocks](x.copy_(-right(x, cos, sin)), x.numel())
        """
    )
    ran = cli("verify", "-b", f"{path}:rope", "--case", "seq=3 batch=1", "--device", "cpu")
    assert words in " ".join(ran.out.split())


@pytest.mark.parametrize(("row", "status"), [("token", 0), ("token % 256", 1)])
def test_a_model_gives_the_interpreter_a_prompt_even_with_a_program_for_each_head(cli, kernels, row, status):
    path = kernels(
        f"""
        import triton
        import triton.language as tl

        @triton.jit
        def _rows(rows):
            token = tl.program_id(0)
            tl.store(rows + token, {row})

        def rope(x, cos, sin, positions):
            rows = torch.empty(x.shape[1], dtype=torch.int64)
            _rows[x.shape[1], x.shape[0] * x.shape[2]](rows)
            at = positions[:, rows]
            return torch.cat([right(x[b, None], cos[at[b]], sin[at[b]]) for b in range(len(x))])
        """
    )
    sizes = {"head_dim": 16, "num_attention_heads": 128, "max_position_embeddings": 1024}
    Path("config.json").write_text(json.dumps(sizes | {"model_type": "llama", "rope_theta": 1e4}))
    ran = cli("verify", "-b", f"{path}:rope", "--model", "config.json", "--device", "cpu")
    assert ran.status == status


def test_a_prompt_with_few_heads_does_not_stand_for_the_models_own(cli, kernels):
    path = kernels(
        """
        import triton
        import triton.language as tl

        @triton.jit
        def _rows(rows):
            tl.store(rows + tl.program_id(0), tl.program_id(0))

        def rope(x, cos, sin, positions):
            if x.shape[1] > 1 and x.shape[2] > 2:
                raise rope_bench.Unsupported("too many heads for a prompt")
            rows = torch.empty(x.shape[1], dtype=torch.int64)
            _rows[x.shape[1],](rows)
            at = positions[:, rows]
            return torch.cat([right(x[b, None], cos[at[b]], sin[at[b]]) for b in range(len(x))])
        """
    )
    sizes = {"head_dim": 16, "num_attention_heads": 16, "max_position_embeddings": 1024}
    Path("config.json").write_text(json.dumps(sizes | {"model_type": "llama", "rope_theta": 1e4}))
    ran = cli("verify", "-b", f"{path}:rope", "--model", "config.json", "--device", "cpu")
    assert ran.status == 3 and "prefill with all its heads" in " ".join(ran.out.split())
