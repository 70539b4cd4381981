"""`rope_backends.rotate` and `rotate_fused` give what the kernels give, on whatever device there is."""

import pytest
import torch

import rope_backends
from rope_backends import _portable
from rope_backends._portable import kernel_for, run

kernels = pytest.importorskip("rope_backends.triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def forms():
    cos, sin = torch.randn(2, 9, 4)
    positions = torch.randint(9, (3, 2, 5))
    yield {"cos": cos, "sin": sin}
    yield {"cos": cos[None, :5, None], "sin": sin[None, :5, None], "pairing": "adjacent", "rotary_start": 8}
    yield {"cos": cos, "sin": sin, "positions": positions, "pair_axis": torch.tensor([0, 2, 1, 1])}
    yield {"cos": cos, "sin": sin, "positions": positions[0], "output_pairing": "adjacent", "conjugate": True}
    frequencies = rope_backends.pack_frequencies(torch.rand(8).double())
    yield {"frequencies": frequencies, "positions": positions[0] * 10**6, "magnitude": 1.5}


@pytest.mark.parametrize("norm", [None, "head", "token"])
def test_results_and_gradients_are_the_kernels(norm):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        for form in forms():
            leaves = {"q": torch.randn(2, 5, 3, 16), "k": torch.randn(2, 5, 2, 16)}
            if norm:
                leaves["q_weight"], leaves["k_weight"] = (
                    torch.randn(16 * (n if norm == "token" else 1)) for n in (3, 2)
                )
                form |= {"eps": 1e-3, "norm": norm, "norm_offset": 1.0}
            found, inputs = [], [x.requires_grad_() for x in leaves.values()]
            for module in (rope_backends, kernels):
                results = (module.rotate_fused if norm else module.rotate)(**leaves, **form)
                found.append([*results, *torch.autograd.grad(sum(x.sin().sum() for x in results), inputs)])
            torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_without_a_gradient_the_kernel_is_launched_directly_with_the_same_result():
    q, k = torch.randn(2, 1, 5, 2, 8, device=DEVICE)
    (cos, sin), kept = torch.randn(2, 5, 4, device=DEVICE), q.clone()
    results = run(kernel_for(q.device, "triton"), q, k, cos, sin)
    torch.testing.assert_close(results, kernels.rotate(q, k, cos, sin))
    assert torch.equal(q, kept)


def test_a_position_outside_the_table_gives_nan():
    q, table = torch.ones(1, 3, 1, 4), torch.ones(2, 2)
    result, _ = rope_backends.rotate(q, q[:, :, :0], table, table, positions=torch.tensor([[-1, 1, 2]]))
    assert result.isnan().all(-1).flatten().tolist() == [True, False, True]


def test_bad_arguments_are_refused():
    q, table = torch.ones(1, 3, 1, 4), torch.ones(3, 2)
    for changes in ({"eps": None}, {"norm": "row"}, {"q_weight": table[0]}, {"rotary_start": 2}):
        with pytest.raises(ValueError):
            rope_backends.rotate_fused(q, q, table, table, **{"eps": 1e-6} | changes)
    with pytest.raises(TypeError, match="q must be a tensor"):
        rope_backends.rotate([1.0], q, table, table)


def test_they_compile_to_one_graph():
    def both(q, table):
        return rope_backends.rotate_fused(*rope_backends.rotate(q, q, table, table), table, table, eps=1e-6)

    q, table = torch.randn(1, 3, 2, 4, device=DEVICE), torch.randn(3, 2, device=DEVICE)
    torch.testing.assert_close(torch.compile(both, fullgraph=True, backend="eager")(q, table), both(q, table))


def test_a_kernel_may_be_loaded_while_a_graph_is_traced(monkeypatch):
    monkeypatch.setattr(_portable, "_loaded", {})
    monkeypatch.setattr(_portable, "_first_that_runs", _portable._first_that_runs.__wrapped__)

    def rotated(q, table):
        return run(kernel_for(q.device, "triton"), q, q, table, table)

    q, table = torch.randn(1, 3, 2, 4, device=DEVICE), torch.randn(3, 2, device=DEVICE)
    compiled = torch.compile(rotated, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(q, table), kernels.rotate(q, q, table, table))


@pytest.mark.gpu
@pytest.mark.nvcc
def test_a_gpu_gets_the_cuda_kernel():
    assert kernel_for(torch.device("cuda", 0), None) == "cuda"
