"""`patch` keeps what a model computes, and all that its user may do with it."""

import copy
import functools
import io
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

import rope_backends
import rope_bench
from rope_backends import patch, patched_layers, unpatch
from rope_backends._patching import rotation

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On a CPU, a patched model would run its own code unless it is given a kernel.
KERNEL = None if DEVICE == "cuda" else "torch"
LANGUAGE = {
    "llama": "rotation",
    "mistral": "rotation",
    "qwen2": "rotation",
    "qwen3": "norm over the head",
    "gemma3_text": "norm over the head",
    "olmo2": "norm over the token",
}
FAMILIES = LANGUAGE | {"flux": "norm over the head", "wan": "norm over the token"}
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1}


def built(family, dtype=torch.float32, **settings):
    """A small model whose norms have unequal weights, and its input."""
    torch.manual_seed(0)
    if family == "flux":
        model = pytest.importorskip("diffusers").FluxTransformer2DModel(
            in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
            joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 6, 6),
        )  # fmt: skip
        shapes = {
            "hidden_states": (2, 9, 4),
            "encoder_hidden_states": (2, 4, 8),
            "pooled_projections": (2, 8),
        }
        given = {name: torch.randn(shape) for name, shape in shapes.items()}
        given |= {"timestep": torch.rand(2), "img_ids": torch.rand(9, 3) * 64, "txt_ids": torch.zeros(4, 3)}
    elif family == "wan":
        model = pytest.importorskip("diffusers").WanTransformer3DModel(
            num_attention_heads=2, attention_head_dim=16, in_channels=4, out_channels=4, text_dim=8,
            freq_dim=8, ffn_dim=16, num_layers=2, rope_max_seq_len=16, **settings,
        )  # fmt: skip
        given = {"hidden_states": torch.randn(1, 4, 2, 4, 6), "encoder_hidden_states": torch.randn(1, 5, 8)}
        given |= {"timestep": torch.rand(1)}
    else:
        config = transformers.AutoConfig.for_model(family, initializer_range=0.1, **SIZES | HEADS | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        given = {"input_ids": torch.randint(2, 64, (3, 6)), "attention_mask": torch.ones(3, 6).long()}
        given["attention_mask"][0, :2] = 0
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    given = {name: x.to(DEVICE, dtype if x.is_floating_point() else x.dtype) for name, x in given.items()}
    return nn.Module.to(model, DEVICE, dtype).eval(), given


def outcome(model, given):
    output = model(**given)[0]
    model.zero_grad()
    output.backward(torch.arange(output.numel()).view(output.shape).to(output.device).sin().to(output))
    return [output.detach(), torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])]


def assert_same(got, due, tolerance=1e-4):
    for a, b in zip(got, due, strict=True):
        assert a.dtype == b.dtype and (a - b).float().norm() <= tolerance * b.float().norm()


@pytest.fixture
def launches(monkeypatch):
    """For each call of a kernel, whether it norms."""
    seen, run = [], rotation.run

    def counted(*arguments, **options):
        seen.append("eps" in options)
        return run(*arguments, **options)

    monkeypatch.setattr(rotation, "run", counted)
    return seen


def check_family(family, kernel, launches, dtype=torch.float32, tolerance=1e-4):
    model, given = built(family, dtype)
    due, state = outcome(model, given), copy.deepcopy(model.state_dict())
    assert patch(model, kernel=kernel) is model
    assert [text.startswith(FAMILIES[family]) for text in patched_layers(model).values()] == [True, True]
    launches.clear()
    assert_same(outcome(model, given), due, tolerance)
    with torch.inference_mode():
        assert_same([model(**given)[0]], due[:1], tolerance)
    assert len(launches) >= 4 and set(launches) == {"norm" in FAMILIES[family]}
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_keeps_its_outputs_and_gradients(family, launches):
    check_family(family, KERNEL, launches)


@pytest.mark.parametrize("family", ["llama", "qwen3", "wan"])
def test_it_does_so_with_the_triton_kernel(family, launches):
    pytest.importorskip("triton")
    check_family(family, "triton", launches)


def test_inspect_model_passes_a_patched_model(launches):
    model = patch(built("qwen3")[0], kernel=KERNEL)
    launches.clear()
    assert set(rope_bench.inspect_model(model).status) == {"pass"} and launches


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["cuda", "triton"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "olmo2", "flux", "wan"])
def test_it_does_so_in_bfloat16_on_a_gpu(family, kernel, launches):
    # On so few tokens cuDNN's backward pass can give NaN, in a model that is not patched too.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        check_family(family, kernel, launches, torch.bfloat16, tolerance=0.06)


@pytest.mark.gpu
def test_a_model_that_is_patched_on_the_cpu_takes_a_kernel_on_the_gpu(launches):
    model, given = built("qwen3")
    due = outcome(model, given)
    patch(model.cpu()).cuda()
    launches.clear()
    assert_same(outcome(model, given), due)
    assert launches == [True, True]


def test_where_there_is_no_kernel_the_models_own_code_runs(launches):
    model, given = built("qwen3")
    ids = given["input_ids"].cpu()
    due = model.cpu()(ids).logits
    assert patched_layers(patch(model))
    launches.clear()
    assert torch.equal(model(ids).logits, due) and not launches


@pytest.mark.parametrize("family", ["qwen3", "flux"])
def test_only_that_instance_changes_and_it_can_be_undone(family, launches):
    (model, given), (other, _) = built(family), built(family)
    if family == "flux":
        shared = next(iter(model.attn_processors.values()))
        model.set_attn_processor(shared), other.set_attn_processor(shared)
    kinds, due = [*map(type, model.modules())], outcome(other, given)
    twin = copy.deepcopy(patch(patch(model, kernel=KERNEL), kernel=KERNEL))
    assert patched_layers(twin) == patched_layers(model) != patched_layers(other) == {}
    assert [*map(type, unpatch(model).modules())] == kinds
    launches.clear()
    assert_same(outcome(model, given) + outcome(other, given), due * 2, 1e-6)
    assert not launches
    for weight in model.parameters():
        weight.data.zero_()
    assert_same(outcome(twin, given), due)
    assert launches


def test_patching_leaves_no_other_trace():
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model, given = built("llama", max_position_embeddings=8, rope_parameters=dynamic)
    model.train()(given["input_ids"].repeat(1, 3))
    grown, random = model.model.rotary_emb.inv_freq, torch.get_rng_state()
    patch(model, kernel=KERNEL)
    assert model.model.rotary_emb.inv_freq is grown and torch.equal(torch.get_rng_state(), random)
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("by_default", [False, True])
def test_hidden_states_can_still_be_asked_for(by_default):
    model, given = built("qwen3", output_hidden_states=by_default)
    assert len(patch(model, kernel=KERNEL)(**given, output_hidden_states=True).hidden_states) == 3


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_it_generates_the_same_tokens(cache):
    model, given = built("qwen3")
    settings = {
        "max_new_tokens": 5,
        "do_sample": False,
        "cache_implementation": cache,
        "disable_compile": True,
    }
    due = model.generate(**given, **settings)
    assert torch.equal(patch(model, kernel=KERNEL).generate(**given, **settings), due)


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_trains_with_checkpointing(reentrant):
    model, given = built("qwen3")
    due = outcome(model, given)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(outcome(patch(model, kernel=KERNEL), given), due)


def test_it_is_fused_under_autocast_with_float32_weights(launches):
    model, given = built("qwen3")
    with torch.autocast(DEVICE, torch.bfloat16):
        due = outcome(model, given)
    patch(model, kernel=KERNEL)
    launches.clear()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same(outcome(model, given), due, 0.06)
    assert launches == [True, True]


@pytest.mark.parametrize("first", ["patch", "lora"])
def test_lora_trains_and_merges(first, launches):
    peft = pytest.importorskip("peft")
    models = []
    for patches in (False, True):
        model, given = built("qwen3")
        if patches and first == "patch":
            patch(model, kernel=KERNEL)
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "k_proj"], init_lora_weights=False)
        models.append(peft.get_peft_model(model, config))
    if first == "lora":
        patch(models[1], kernel=KERNEL)
    launches.clear()
    assert_same(outcome(models[1], given), due := outcome(models[0], given))
    assert_same([models[1].merge_and_unload()(**given)[0]], due[:1])
    assert launches == [True] * 4


def test_what_is_saved_needs_nothing_of_ours(tmp_path):
    model, given = built("qwen3")
    due = outcome(model, given)
    patch(model, kernel=KERNEL).save_pretrained(tmp_path)
    torch.save(model, whole := io.BytesIO())
    assert b"rope_backends" not in whole.getvalue()
    for loaded in (
        torch.load(io.BytesIO(whole.getvalue()), weights_only=False),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE),
    ):
        assert_same(outcome(loaded, given), due)


@pytest.mark.parametrize("family", ["qwen3", "flux", "wan"])
def test_it_compiles_to_one_graph_that_calls_our_operator(family):
    pytest.importorskip("triton")
    model, given = built(family)
    due, graphs = outcome(model, given), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    patch(model, kernel=KERNEL and "triton")
    assert_same(outcome(torch.compile(model, fullgraph=True, backend=backend), given), due)
    assert len(graphs) == 1 and "_rotate_fused" in graphs[0]


def test_a_hook_on_a_norm_still_counts(launches):
    (model, given), (other, _) = built("qwen3"), built("qwen3")
    for each in (patch(model, kernel=KERNEL), other):
        each.model.layers[0].self_attn.q_norm.register_forward_hook(lambda module, args, result: result * 2)
    launches.clear()
    assert_same(outcome(model, given), outcome(other, given))
    assert launches == [False, True]


def test_a_norm_whose_class_is_changed_later_is_called(monkeypatch):
    (model, given), (other, _) = built("qwen3"), built("qwen3")
    patch(model, kernel=KERNEL)
    kind = type(other.model.norm)
    monkeypatch.setattr(kind, "forward", lambda module, x, right=kind.forward: 1.5 * right(module, x))
    assert_same(outcome(model, given), outcome(other, given))


@pytest.mark.parametrize("family", ["qwen3", "wan"])
def test_attention_whose_class_is_changed_later_is_called(monkeypatch, launches, family):
    (model, given), (other, _) = built(family), built(family)
    layer = other.get_submodule(next(iter(patched_layers(patch(model, kernel=KERNEL)))))
    worker, name = (layer.processor, "__call__") if family == "wan" else (layer, "forward")
    own = getattr(type(worker), name)

    @functools.wraps(own)
    def scaled(*args, **kwargs):
        return tree_map_only(torch.Tensor, lambda x: 1.5 * x, own(*args, **kwargs))

    monkeypatch.setattr(type(worker), name, scaled)
    assert_same(outcome(model, given), due := outcome(other, given))
    patch(model, kernel=KERNEL)
    launches.clear()
    assert_same(outcome(model, given), due)
    assert launches


def test_a_function_that_is_replaced_later_is_called(monkeypatch):
    (model, given), (other, _) = built("qwen3"), built("qwen3")
    patch(model, kernel=KERNEL)
    monkeypatch.setattr(sys.modules[type(other).__module__], "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    assert_same(outcome(model, given), outcome(other, given))


def test_a_layer_with_a_hook_of_accelerate_is_patched(launches):
    hooks = pytest.importorskip("accelerate.hooks")
    model, given = built("qwen3")
    hooks.add_hook_to_module(model.model.layers[0].self_attn, hooks.ModelHook())
    for change, due in ((lambda: patch(model, kernel=KERNEL), [True, True]), (lambda: unpatch(model), [])):
        change()
        launches.clear()
        model(**given)
        assert launches == due


def test_wan_for_images_gets_its_image():
    assert len(patched_layers(patch(built("wan", image_dim=8, added_kv_proj_dim=32)[0], kernel=KERNEL))) == 2


def test_tables_that_differ_only_with_several_axes_are_refused():
    model, _ = built("llama")

    def by_axis(x, position_ids):
        rows = position_ids.expand(2, -1, -1)[..., None] * torch.ones(8, device=x.device)
        return torch.cat([*rows], -1).cos(), torch.cat([*rows], -1).sin()

    model.model.rotary_emb.forward = by_axis
    with pytest.raises(ValueError, match="different angles"):
        patch(model, kernel=KERNEL)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="torch module"):
        patch("Qwen/Qwen3-8B")
    with pytest.raises(ValueError, match="example"):
        patch(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="kernel must be"):
        patch(nn.Linear(2, 2), kernel="opencl")
    with pytest.raises(ValueError, match="does not run on cpu here: it needs an NVIDIA GPU"):
        patch(nn.Linear(2, 2), kernel="cuda")


def test_importing_the_package_needs_no_torch():
    code = "import sys, rope_backends; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert {"patch", "rotate", "rotate_fused"} <= set(rope_backends.__all__)
