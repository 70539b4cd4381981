"""`rotate` and `rotate_`. Without a GPU, Triton's run in its interpreter."""

import importlib

import numpy as np
import pytest
import torch

from rope_backends._frequencies import pack_frequencies
from rope_reference import Rope

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INV_FREQ = 10000.0 ** -(np.arange(16) / 16)


@pytest.fixture(params=["triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel(request):
    return importlib.import_module(f"rope_backends.{request.param}")


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=dtype).to(DEVICE)


def tables(rows):
    angles = torch.arange(rows)[:, None] * torch.tensor(INV_FREQ)
    return angles.cos().float().to(DEVICE), angles.sin().float().to(DEVICE)


def expected(x, positions, **rope):
    rope = Rope(x.shape[-1], inv_freq=INV_FREQ, **rope)
    return torch.from_numpy(rope.apply(x.cpu().numpy(), positions.cpu().numpy())).to(x)


def test_both_functions_match_the_oracle_at_huge_and_negative_positions(kernel):
    q, k = random(2, 3, 4, 48), random(2, 3, 2, 48)
    positions = torch.tensor([[0, 2**31 - 1, -77], [10**6, 5, 2**24 + 1]], device=DEVICE)
    rope = {"pairing": "adjacent", "output_pairing": "half", "rotary_start": 16, "magnitude": 1.25}
    frequencies = kernel.pack_frequencies(torch.tensor(INV_FREQ, device=DEVICE))
    wanted = expected(q, positions, **rope), expected(k, positions, **rope)
    torch.testing.assert_close(
        kernel.rotate(q, k, positions=positions, frequencies=frequencies, **rope), wanted
    )
    assert kernel.rotate_(q, k, positions=positions, frequencies=frequencies, **rope) is None
    torch.testing.assert_close((q, k), wanted)


def test_a_packed_cache_and_positions_shared_by_the_batch(kernel):
    q, k, positions = random(2, 3, 4, 32), random(2, 3, 1, 32), torch.tensor([[7, 0, 3]], device=DEVICE)
    cache = torch.cat(tables(8), dim=1)
    got, _ = kernel.rotate(q, k, cache[:, :16], cache[:, 16:], positions=positions)
    torch.testing.assert_close(got, expected(q, positions.expand(2, 3)))


@pytest.mark.parametrize("channel_stride", [1, 2])
def test_a_position_outside_the_table_gives_nan_in_its_own_token_alone(kernel, channel_stride):
    q, k = random(1, 4, 2, 32 * channel_stride)[..., ::channel_stride], random(1, 4, 1, 32)
    positions = torch.tensor([[8, -1, 2**40, 7]], device=DEVICE)
    wanted = expected(q[:, 3:], positions[:, 3:])
    kernel.rotate_(q, k, *tables(8), positions=positions)
    assert q[:, :3].isnan().all() and k[:, :3].isnan().all()
    torch.testing.assert_close(q[:, 3:], wanted)


def test_an_axis_that_does_not_exist_gives_nan_in_its_own_pair_alone(kernel):
    axis = torch.tensor([0] * 14 + [2, -1], device=DEVICE)
    positions = torch.ones(2, 1, 3, dtype=torch.int64, device=DEVICE)
    frequencies = pack_frequencies(torch.tensor(INV_FREQ, device=DEVICE))
    q, _ = kernel.rotate(
        random(1, 3, 2, 32), random(1, 3, 1, 32), positions=positions, frequencies=frequencies, pair_axis=axis
    )
    assert q.isnan().any(dim=(0, 1, 2)).nonzero().flatten().tolist() == [14, 15, 30, 31]


def test_the_gradient_is_the_transpose(kernel):
    q, k = (random(1, 2, heads, 6, dtype=torch.float64).requires_grad_() for heads in (2, 1))
    cos, sin = random(2, 2, dtype=torch.float64), random(3, 2, dtype=torch.float64)[:2]
    options = {"pairing": "adjacent", "output_pairing": "half", "rotary_start": 1}
    assert torch.autograd.gradcheck(
        lambda q, k: kernel.rotate(q, k, cos, sin, **options), (q, k), fast_mode=True
    )


def test_the_operator_passes_opcheck(kernel):
    operator = getattr(torch.ops.rope_backends, f"{kernel.__name__.rpartition('.')[2]}_rotate")
    q, k = random(2, 4, 3, 40).transpose(1, 2).requires_grad_(), random(2, 3, 2, 40).requires_grad_()
    results = torch.library.opcheck(
        operator, (q, k, *tables(3), None, None, None, 1.0, True, False, 8, False)
    )
    assert set(results.values()) == {"SUCCESS"}


def test_it_compiles_whole_with_the_same_gradients(kernel):
    cos, sin = tables(3)

    def loss(q, k):
        q, k = kernel.rotate(q * 2, k, cos, sin, pairing="adjacent")
        return (q[:, :, :2] * k.flip(1)).sum()

    inputs = random(2, 3, 4, 32).requires_grad_(), random(2, 3, 2, 32).requires_grad_()
    compiled = torch.compile(loss, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    torch.testing.assert_close(
        torch.autograd.grad(compiled(*inputs), inputs), torch.autograd.grad(loss(*inputs), inputs)
    )


@pytest.mark.gpu
def test_both_functions_replay_in_a_cuda_graph(kernel):
    q, k, (cos, sin) = random(2, 3, 4, 32), random(2, 3, 2, 32), tables(9)
    positions, original = torch.zeros(2, 3, dtype=torch.int64, device=DEVICE), q.clone()
    kernel.rotate_(*kernel.rotate(q, k, cos, sin, positions=positions), cos, sin, positions=positions)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result, _ = kernel.rotate(q, k, cos, sin, positions=positions)
        kernel.rotate_(q, k, cos, sin, positions=positions)
    positions.copy_(torch.arange(6).view(2, 3))
    graph.replay()
    torch.testing.assert_close((result, q), (expected(original, positions),) * 2)


def test_autograd_notices_a_saved_tensor_that_was_rotated_in_place(kernel):
    weight, q = random(1, 2, 1, 32).requires_grad_(), random(1, 2, 2, 32)
    loss = (weight * q).sum()
    kernel.rotate_(q, random(1, 2, 1, 32), *tables(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int64, device=DEVICE)


BAD_ARGUMENTS = [
    ("differ in heads alone", lambda a: {"k": a["k"][:, :2]}),
    ("differ in heads alone", lambda a: {"q": a["q"][0]}),
    ("differ in heads alone", lambda a: {"k": a["k"].half()}),
    ("must be float16", lambda a: {"q": a["q"].int(), "k": a["k"].int()}),
    ("one CUDA device", lambda a: {"cos": a["cos"].to("meta" if DEVICE == "cpu" else "cpu")}),
    ("either cos and sin", lambda a: {"sin": None}),
    ("either cos and sin", lambda a: {"frequencies": integers(2, 16)}),
    ("one shape and dtype", lambda a: {"sin": a["sin"][:, :8]}),
    ("same strides", lambda a: {"sin": a["sin"].T.contiguous().T}),
    ("must be float32", lambda a: {"cos": a["cos"].half(), "sin": a["sin"].half()}),
    ("rows, pairs", lambda a: {"cos": a["cos"][None], "sin": a["sin"][None]}),
    ("fewer rows", lambda a: {"cos": a["cos"][:2], "sin": a["sin"][:2]}),
    ("do not broadcast", lambda a: {"cos": random(1, 3, 4, 16), "sin": random(1, 3, 4, 16)}),
    ("magnitude goes with", lambda a: {"magnitude": 2.0}),
    ("does not fit in the head", lambda a: {"rotary_start": 1}),
    ("does not fit in the head", lambda a: {"rotary_start": -2}),
    ("pack_frequencies", lambda a: {"cos": None, "sin": None, "frequencies": random(16)}),
    ("positions must be int64", lambda a: {"positions": integers(2, 3).int()}),
    ("positions must be int64", lambda a: {"positions": integers(2, 4)}),
    ("need pair_axis", lambda a: {"positions": integers(3, 2, 3)}),
    ("pair_axis needs positions", lambda a: {"pair_axis": integers(16)}),
    ("pair_axis must be", lambda a: {"positions": integers(3, 2, 3), "pair_axis": integers(8)}),
    ("'half' or 'adjacent'", lambda a: {"pairing": "neox"}),
    ("rotated twice", lambda a: {"k": a["q"]}),
    ("requires grad", lambda a: {"k": a["k"].requires_grad_()}),
    ("expanded tensor", lambda a: {"k": a["k"][:1].expand(2, -1, -1, -1)}),
]


@pytest.mark.parametrize(("message", "change"), BAD_ARGUMENTS)
def test_bad_arguments_are_refused_before_anything_is_written(kernel, message, change):
    cos, sin = tables(3)
    arguments = {"q": random(2, 3, 4, 32), "k": random(2, 3, 2, 32), "cos": cos, "sin": sin}
    with pytest.raises(ValueError, match=message):
        kernel.rotate_(**arguments | change(arguments))
    assert torch.equal(arguments["q"], random(2, 3, 4, 32))


@pytest.mark.parametrize("change", [{"k": None}, {"positions": [[0, 1, 2]]}])
def test_what_is_no_tensor_is_refused(kernel, change):
    cos, sin = tables(3)
    arguments = {"q": random(2, 3, 4, 32), "k": random(2, 3, 2, 32), "cos": cos, "sin": sin}
    with pytest.raises(TypeError, match="tensor"):
        kernel.rotate_(**arguments | change)
