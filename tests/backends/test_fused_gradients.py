"""`rotate_fused`, against autograd in float64. Without a GPU, Triton's runs in its interpreter."""

import importlib

import pytest
import torch

from rope_backends._frequencies import pack_frequencies
from rope_backends._operands import Backward, Operands, split_pairs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LEAVES = ("q", "k", "q_weight", "k_weight")
ROWS = 50  # of a table that is read by position


@pytest.fixture(params=["triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel(request):
    return importlib.import_module(f"rope_backends.{request.param}")


def random(*shape, order=(0, 1, 2, 3)):
    """Its axes lie in memory in that order."""
    x = torch.randn([shape[axis] for axis in order], dtype=torch.float64, device=DEVICE)
    return x.permute([order.index(axis) for axis in range(4)])


def arguments(
    dtype=torch.float32, tokens=(2, 5), heads=(3, 2), width=32, pairs=None, source="table", axes=1,
    weights="same", tables=torch.float32, order=(0, 1, 2, 3), **keywords,
):  # fmt: skip
    torch.manual_seed(0)
    pairs, a = pairs or width // 2, {"eps": 1e-3, **keywords}
    for name, count in zip("qk", heads, strict=True):
        # Each head has a size of its own, so that eps and the extent of the norm both matter.
        sizes = 10 ** (torch.rand(*tokens, count, 1, device=DEVICE) * 3 - 2)
        a[name] = random(*tokens, count, width, order=order).mul_(sizes).to(dtype)
        if weights:
            weight = torch.randn(width * (count if a.get("norm") == "token" else 1), device=DEVICE)
            a[f"{name}_weight"] = weight.to(dtype if weights == "same" else weights)
    inv_freq = 100.0 ** -(torch.arange(pairs, dtype=torch.float64, device=DEVICE) / pairs)
    if source != "table":
        a["positions"] = torch.randint(ROWS, (axes, *tokens), device=DEVICE)
    if axes > 1:
        a["pair_axis"] = torch.arange(pairs, device=DEVICE) % axes
    angles = torch.arange(max(ROWS, tokens[1]), device=DEVICE)[:, None] * inv_freq
    exact = angles.cos(), angles.sin()
    if source == "angles":
        return a | {"frequencies": pack_frequencies(inv_freq)}, exact
    cos, sin = (x.to(tables) for x in exact)
    return a | {"cos": cos, "sin": sin}, (cos.double(), sin.double())


def by_formula(x, weight, a, tables):
    y = x * torch.rsqrt(x.square().mean((2, 3) if a.get("norm") == "token" else 3, keepdim=True) + a["eps"])
    if weight is not None:
        y = y * (weight.view(-1, x.shape[3]) + a.get("norm_offset", 0))
    pair = torch.arange(tables[0].shape[1], device=DEVICE)
    positions = a.get("positions", torch.arange(x.shape[1], device=DEVICE)[None, None])
    rows = positions.movedim(0, -1)[..., a.get("pair_axis", pair * 0)]
    cos, sin = (table[rows, pair][:, :, None] * a.get("magnitude", 1) for table in tables)
    sin = -sin if a.get("conjugate") else sin
    start, pairing = a.get("rotary_start", 0), a.get("pairing", "half")
    before, span, after = y.tensor_split([start, start + 2 * len(pair)], 3)
    u, v = split_pairs(span, pairing == "adjacent")
    both = torch.stack([u * cos - v * sin, u * sin + v * cos], 3)
    both = both.transpose(3, 4) if a.get("output_pairing", pairing) == "adjacent" else both
    return torch.cat([before, both.flatten(3), after], 3)


def results_and_gradients(function, a, given, dtype=None):
    leaves = {name: a[name].detach().to(dtype).requires_grad_() for name in LEAVES if name in a}
    results = function(**a | leaves)
    return *results, *torch.autograd.grad(results, list(leaves.values()), [x.to(dtype) for x in given])


def assert_right(kernel, gradient_order=(0, 1, 2, 3), **form):
    a, tables = arguments(**form)
    given = [random(*a[name].shape, order=gradient_order).to(a[name].dtype) for name in "qk"]

    def formula(**b):
        return [by_formula(b[name], b.get(f"{name}_weight"), b, tables) for name in "qk"]

    got = results_and_gradients(kernel.rotate_fused, a, given)
    for x, wanted in zip(got, results_and_gradients(formula, a, given, torch.float64), strict=True):
        # One rounding of each element, and that of sums in the arithmetic's type, against its head's largest.
        arithmetic = torch.finfo(torch.promote_types(a["q"].dtype, torch.float32)).eps
        largest = wanted.abs().amax(-1, keepdim=True) if x.numel() else 0
        rounding = torch.finfo(x.dtype).eps * (wanted.abs() + torch.finfo(x.dtype).tiny)
        assert x.shape == wanted.shape and ((x - wanted).abs() <= rounding + 64 * arithmetic * largest).all()
    return a, given, got


HALF, HEADS_FIRST, SEQ_FIRST = {"dtype": torch.float16}, (0, 2, 1, 3), (1, 0, 2, 3)
FORMS = [
    {},
    {"dtype": torch.float64, "source": "angles", "magnitude": 1.25, "conjugate": True},
    {"dtype": torch.float64, "weights": torch.float32, "norm": "token"},
    HALF | {"width": 128, "heads": (8, 2), "tables": torch.float16, "gradient_order": HEADS_FIRST},
    HALF | {"weights": torch.float32, "norm_offset": 1.0, "source": "positions", "order": HEADS_FIRST},
    HALF | {"norm": "token", "pairing": "adjacent", "heads": (10, 3), "width": 64, "weights": torch.float32},
    HALF | {"weights": None, "width": 72, "pairing": "adjacent", "conjugate": True},
    HALF | {"width": 72, "norm": "token", "heads": (7, 7), "source": "positions", "axes": 3},
    HALF | {"width": 96, "pairs": 16, "rotary_start": 16, "source": "angles", "axes": 2},
    {"width": 11, "pairs": 3, "rotary_start": 5, "pairing": "adjacent", "output_pairing": "half"},
    {"norm": "token", "weights": None, "order": (3, 2, 1, 0), "output_pairing": "adjacent"},
    HALF | {"norm": "token", "heads": (40, 8), "width": 128, "tables": torch.float16, "source": "positions"},
    HALF | {"order": SEQ_FIRST, "gradient_order": SEQ_FIRST, "tables": torch.float16},
    HALF | {"order": SEQ_FIRST, "norm": "token", "source": "positions"},
    {"heads": (3, 0)},
    {"heads": (3, 0), "norm": "token"},
    {"tokens": (2, 0)},
]


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_results_and_gradients_are_those_of_the_formula(kernel, form):
    assert_right(kernel, **form)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS[:-1], ids=str)
def test_many_tokens_give_right_gradients_with_the_same_bits_on_every_run(kernel, form):
    bfloat16 = {name: torch.bfloat16 for name in ("dtype", "tables") if form.get(name) == torch.float16}
    a, given, first = assert_right(kernel, **form | bfloat16 | {"tokens": (3, 1367)})
    for _ in range(3):
        assert all(map(torch.equal, results_and_gradients(kernel.rotate_fused, a, given), first))


@pytest.mark.parametrize("norm", ["head", "token"])
def test_a_triton_program_that_takes_many_steps_keeps_its_sums(norm, monkeypatch):
    monkeypatch.setattr("rope_backends.triton._backward_tiling.INTERPRETED_TILE", 64)
    assert_right(importlib.import_module("rope_backends.triton"), norm=norm, heads=(5, 1))


@pytest.mark.parametrize("norm", ["head", "token"])
def test_a_position_outside_the_table_spoils_no_other_token_s_gradient(kernel, norm):
    a, given, right = assert_right(kernel, **HALF, source="positions", norm=norm)
    a["positions"][0, 1, 2:4] = torch.tensor([ROWS, -1])
    dq = results_and_gradients(kernel.rotate_fused, a, given)[2]
    right[2][1, 2:4] = torch.nan
    torch.testing.assert_close(dq, right[2], rtol=0, atol=0, equal_nan=True)


def test_it_saves_only_its_inputs(kernel):
    a, saved = arguments()[0], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), lambda _: None):
        kernel.rotate_fused(**a | {"q": a["q"].requires_grad_()})
    assert sorted(saved) == sorted(x.data_ptr() for x in a.values() if isinstance(x, torch.Tensor))


@pytest.mark.parametrize("trained", ["q", "k_weight"])
def test_one_input_alone_may_be_trained_by_a_loss_on_one_result(kernel, trained):
    a, tables = arguments()
    name, leaf = trained[0], a[trained].requires_grad_()
    [got] = torch.autograd.grad(kernel.rotate_fused(**a)["qk".index(name)].sum(), leaf)
    [wanted] = torch.autograd.grad(by_formula(a[name].double(), a[f"{name}_weight"], a, tables).sum(), leaf)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-5)


def test_autocast_changes_nothing(kernel):
    a, given, plain = assert_right(kernel, **HALF, weights=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert all(map(torch.equal, results_and_gradients(kernel.rotate_fused, a, given), plain))


def test_the_operator_passes_opcheck(kernel):
    operator = getattr(torch.ops.rope_backends, f"{kernel.__name__.rpartition('.')[2]}_rotate_fused")
    a = arguments(order=HEADS_FIRST, pairs=8)[0]
    tensors = *(a[name].requires_grad_() for name in LEAVES), a["cos"], a["sin"], None, None, None
    results = torch.library.opcheck(operator, (*tensors, 1.0, True, True, 8, False, 1e-3, 1.0, False))
    assert set(results.values()) == {"SUCCESS"}


def test_it_compiles_whole_with_the_same_gradients(kernel):
    a, given, eager = assert_right(kernel)
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(lambda **b: kernel.rotate_fused(**b), fullgraph=True, backend=backend)
    assert all(map(torch.equal, results_and_gradients(compiled, a, given), eager))


@pytest.mark.gpu
def test_both_passes_replay_in_a_cuda_graph_with_new_data(kernel):
    a, given, _ = assert_right(kernel, source="positions")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = results_and_gradients(kernel.rotate_fused, a, given)
    a["q"].normal_(), a["positions"].random_(ROWS), given[1].normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, results_and_gradients(kernel.rotate_fused, a, given)))


BAD_ARGUMENTS = [
    ("'head' or 'token'", lambda a: {"norm": "layer"}),
    ("a norm takes eps", lambda a: {"eps": None}),
    ("a norm takes eps", lambda a: {"eps": float("nan")}),
    ("both q_weight and k_weight", lambda a: {"k_weight": None}),
    ("both float32", lambda a: {"k_weight": a["k_weight"].float()}),
    ("both float32", lambda a: {name: a[name].bfloat16() for name in LEAVES[2:]}),
    ("weights must be contiguous", lambda a: {"norm": "token"}),
    ("must not require one", lambda a: {"cos": a["cos"].requires_grad_()}),
    ("differ in heads alone", lambda a: {"k": a["k"].float()}),
]


@pytest.mark.parametrize(("message", "change"), BAD_ARGUMENTS)
def test_bad_arguments_are_refused(kernel, message, change):
    a = arguments(**HALF)[0]
    with pytest.raises(ValueError, match=message):
        kernel.rotate_fused(**a | change(a))


def backward_call(kernel):
    a, given, (_, _, *wanted) = assert_right(kernel)
    dq, dk, *of_weights = results = [torch.full_like(a[name], torch.nan) for name in LEAVES]
    o = Operands(a["q"], a["k"], dq, dk, a["cos"], a["sin"], *[None] * 5, 1.0, False, False, 0, False)
    b = Backward(*given, a["q_weight"], a["k_weight"], *of_weights, a["eps"], 0.0, False)
    launch = (kernel._extension() if kernel.__name__.endswith("cuda") else kernel._launch).launch_backward
    return launch, o, b, results, wanted


def test_the_backward_pass_fills_the_tensors_that_it_is_given(kernel):
    launch, o, b, results, wanted = backward_call(kernel)
    launch(*o, *b)
    assert all(map(torch.equal, results, wanted))


def test_the_backward_pass_refuses_results_that_do_not_fit(kernel):
    launch, o, b, results, _ = backward_call(kernel)
    for message, change in [
        ("shapes and dtype", {"k_gradient": b.q_gradient}),
        ("go together", {"dk_weight": None}),
        ("go together", {"dk_weight": b.dk_weight[:16]}),
        ("same memory", {"q_gradient": o.q_out}),
        ("same memory", {"dk_weight": b.dq_weight}),
    ]:
        with pytest.raises(ValueError, match=message):
            launch(*o, *b._replace(**change))
    assert all(x.isnan().all() for x in results)
