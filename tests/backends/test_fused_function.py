"""`rotate_fused_`. Without a GPU, Triton's runs in its interpreter. The harness judges its values."""

import importlib

import numpy as np
import pytest
import torch

from rope_reference import Rope, paged_store, rms_norm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INV_FREQ = 10000.0 ** -(np.arange(16) / 16)
FP8 = torch.float8_e4m3fn


@pytest.fixture(params=["triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel(request):
    return importlib.import_module(f"rope_backends.{request.param}")


def arguments(dtype=torch.float16):
    """q, k and v are views of one buffer, and the caches of another, with a spare page at each end."""
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 3, 8, 32).to(DEVICE, dtype).split([4, 2, 2], dim=2)
    k_cache, v_cache = torch.zeros(5, 4, 2, 64, dtype=dtype, device=DEVICE)[1:4].chunk(2, dim=3)
    q_weight, k_weight = (torch.rand(2, 32) + 0.5).to(DEVICE, dtype)
    angles = torch.arange(9)[:, None] * torch.tensor(INV_FREQ)
    return {
        **{"q": q, "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache},
        **{"cos": angles.cos().float().to(DEVICE), "sin": angles.sin().float().to(DEVICE)},
        **{"eps": 1e-6, "q_weight": q_weight, "k_weight": k_weight},
        "positions": torch.tensor([[8, 0, 3]], device=DEVICE),
        "slots": torch.tensor([11, 0, -1, 5, 4, 7], device=DEVICE),
    }


def expected(a):
    given = {name: x.cpu().numpy() for name, x in a.items() if name != "eps"}
    rope, positions = Rope(32, inv_freq=INV_FREQ), given["positions"].repeat(2, 0)
    q, k = (rope.apply(rms_norm(given[n], given[f"{n}_weight"], eps=a["eps"]), positions) for n in "qk")
    k_cache, v_cache = (
        paged_store(given[f"{n}_cache"], x, given["slots"]) for n, x in (("k", k), ("v", given["v"]))
    )
    results = {"q": q, "k": given["k"].copy(), "k_cache": k_cache, "v_cache": v_cache}
    return {name: torch.from_numpy(x).to(a[name]) for name, x in results.items()}


def assert_holds(a, wanted):
    torch.testing.assert_close({name: a[name] for name in wanted}, wanted, atol=1e-3, rtol=2e-3)


def test_it_matches_the_oracle_and_leaves_k_as_it_was(kernel):
    wanted = expected(a := arguments())
    assert kernel.rotate_fused_(**a) is None
    assert_holds(a, wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_slot_outside_the_cache_stores_nothing(kernel, dtype):
    a = arguments(dtype) | {"slots": torch.tensor([12, -2, 2**32, -(2**32), 2**62, 5], device=DEVICE)}
    kernel.rotate_fused_(**a)
    assert a["k_cache"]._base.flatten(0, 1).flatten(1).any(1).nonzero().flatten().tolist() == [4 + 5]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_position_outside_the_table_gives_nan_in_its_own_token_alone(kernel, dtype):
    kernel.rotate_fused_(
        **(a := arguments(dtype) | {"positions": torch.tensor([[9, 2**32, 8]], device=DEVICE)})
    )
    assert a["q"][:, :2].isnan().all() and a["q"][:, 2].isfinite().all() and a["v_cache"].isfinite().all()


def test_without_a_stage_k_alone_may_go_to_a_new_tensor(kernel):
    a = {name: x for name, x in arguments().items() if name in ("q", "k", "cos", "sin")}
    wanted, k = kernel.rotate(**a), a["k"].clone()
    kernel.rotate_fused_(**a, k_out=(k_out := torch.empty_like(k)))
    torch.testing.assert_close((a["q"], k_out, a["k"]), (*wanted, k))


def test_it_compiles_whole(kernel):
    wanted, a = expected(arguments()), arguments()
    rest = {name: x for name, x in a.items() if name not in ("q", "k", "v", "k_cache", "v_cache")}

    def layer(qkv, cache):
        (q, k, v), (k_cache, v_cache) = (qkv + 0).split([4, 2, 2], dim=2), cache[1:4].chunk(2, dim=3)
        kernel.rotate_fused_(q, k, v=v, k_cache=k_cache, v_cache=v_cache, **rest)
        return q * 1

    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    assert_holds(a | {"q": compiled(a["q"]._base, a["k_cache"]._base)}, wanted)


@pytest.mark.gpu
def test_it_replays_in_a_cuda_graph_with_new_slots_and_positions(kernel):
    kernel.rotate_fused_(**arguments())
    a = arguments()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel.rotate_fused_(**a)
    a["slots"].copy_(torch.arange(6)), a["positions"].copy_(torch.arange(3))
    wanted = expected(a)
    graph.replay()
    assert_holds(a, wanted)


def one(dtype=torch.float32):
    return torch.ones(1, dtype=dtype, device=DEVICE)


BAD_ARGUMENTS = [
    ("'head' or 'token'", lambda a: {"norm": "layer"}),
    ("'divide' or 'multiply'", lambda a: {"scale": "times"}),
    ("a norm takes eps", lambda a: {"eps": None}),
    ("a norm takes eps", lambda a: {"k_weight": None}),
    ("a norm takes eps", lambda a: {"eps": -1.0}),
    ("a norm takes eps", lambda a: {"eps": None, "q_weight": None, "k_weight": None, "norm": "token"}),
    ("no gradient", lambda a: {"q_weight": a["q_weight"].clone().requires_grad_()}),
    ("the same memory", lambda a: {"v": a["q"][:, :, :2]}),
    ("weights must be", lambda a: {"q_weight": a["q_weight"].double()}),
    ("weights must be", lambda a: {"norm": "token"}),
    ("one CUDA device", lambda a: {"slots": a["slots"].to("meta" if DEVICE == "cpu" else "cpu")}),
    ("k_cache and slots", lambda a: {"slots": None}),
    ("no k_out", lambda a: {"k_out": a["k"].clone()}),
    ("v goes with", lambda a: {"v_cache": None}),
    ("v goes with", lambda a: {"v": None, "v_cache": None, "v_scale": one()}),
    ("slots must be", lambda a: {"slots": a["slots"].int()}),
    ("slots must be", lambda a: {"slots": a["slots"][:5]}),
    ("k_cache must be", lambda a: {"k_cache": a["k_cache"].flatten(0, 1)}),
    ("k_cache must be", lambda a: {"k_cache": a["k_cache"][..., :16]}),
    ("v must differ", lambda a: {"v": a["v"][:, :2]}),
    ("v_cache must be", lambda a: {"v_cache": a["v_cache"][:2]}),
    ("a scale must be", lambda a: {"k_scale": one(torch.float16)}),
    ("float8_e4m3fn if it has a scale", lambda a: {"q_scale": one()}),
    ("float8_e4m3fn if it has a scale", lambda a: {"v_cache": a["v_cache"].to(FP8)}),
    ("shaped like q and k", lambda a: {"q_out": a["q"][:1].clone()}),
    ("the same memory", lambda a: {"v_cache": a["k_cache"]}),
    ("expanded tensor", lambda a: {"v_cache": a["v_cache"][:1].expand(3, -1, -1, -1)}),
]


@pytest.mark.parametrize(("message", "change"), BAD_ARGUMENTS)
def test_bad_arguments_are_refused_before_anything_is_written(kernel, message, change):
    a = arguments()
    with pytest.raises(ValueError, match=message):
        kernel.rotate_fused_(**a | change(a))
    assert torch.equal(a["q"], arguments()["q"]) and not a["k_cache"].any()


@pytest.mark.parametrize("change", [{"k_scale": 0.5}, {"slots": [0] * 6}])
def test_what_is_no_tensor_is_refused(kernel, change):
    with pytest.raises(TypeError, match="tensor"):
        kernel.rotate_fused_(**arguments() | change)
