"""Small forward passes of a model, which leave no trace on it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_BATCH, _TOKENS, _PADDING = 2, 7, 2
_WAN_TEXT = 512  # Wan takes all tokens before the last so many for an image's
_MOST_AXES = 4


def forward_passes(model: nn.Module, example: Mapping[str, Any] | None) -> list[Callable[[], list[Tensor]]]:
    """One as it is, and one at far positions. Each gives the same floating-point results at every call."""
    module, arguments = (model, example) if example is not None else _made_up(model)
    return [partial(_results, module, arguments, far) for far in (False, True)]


def _results(model: nn.Module, arguments: Mapping[str, Any], far: bool) -> list[Tensor]:
    with _borrowed(model), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        with contextlib.ExitStack() as hooks:
            for module in filter(_makes_tables, model.modules() if far else ()):
                hooks.enter_context(module.register_forward_hook(_at_far_positions, with_kwargs=True))
            output = model(**arguments)
        values = tree_leaves(dict(output) if isinstance(output, Mapping) else output)
        return [x for x in values if isinstance(x, Tensor) and x.is_floating_point()]


@contextlib.contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """In evaluation mode. A forward pass may swap a scaling's buffers or add hooks, which are put back."""
    before: list[tuple[Any, Any]] = [
        (own, own.copy())
        for module in model.modules()
        for own in (vars(module), module._buffers, module._forward_hooks, module._forward_pre_hooks)
    ]
    try:
        for module in model.modules():
            module.training = False  # eval() merges the weights of some LoRA layers
        with own_random_numbers(model):
            yield
    finally:
        for own, content in before:
            own.clear()
            own.update(content)


@contextlib.contextmanager
def own_random_numbers(model: nn.Module) -> Iterator[None]:
    gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    with torch.random.fork_rng(gpus, device_type="cuda"):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(0)
        yield


def _makes_tables(module: nn.Module) -> bool:
    if any(True for _ in module.parameters()) or isinstance(module, torch.jit.ScriptModule):
        return False
    return "position_ids" in inspect.signature(module.forward).parameters


def _at_far_positions(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    """The tables for random positions, with as many axes as it takes: text alone would hide their layout."""
    call = inspect.signature(module.forward).bind(*args, **kwargs)
    if not isinstance(near := call.arguments.get("position_ids"), Tensor):
        return output
    config = getattr(module, "config", None)
    end = getattr(config, "max_position_embeddings", None) or int(near.max()) + 1
    for shape in (*((axes, *near.shape[-2:]) for axes in range(_MOST_AXES, 1, -1)), near.shape):
        call.arguments["position_ids"] = torch.randint(int(end), shape, device=near.device).to(near.dtype)
        with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
            if _shapes(far := module.forward(*call.args, **call.kwargs)) == _shapes(output):
                return far
    return output


def _shapes(output: Any) -> list[Any]:
    return [getattr(x, "shape", None) for x in tree_leaves(output)]


def _made_up(model: nn.Module) -> tuple[nn.Module, dict[str, Any]]:
    """The outermost module whose arguments we know, and those. A wrapper may take only `*args`."""
    weights = [x for x in model.parameters() if x.is_floating_point()]
    device = next((x.device for x in weights if not x.is_meta), torch.device("cpu"))
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        names = inspect.signature(module.forward).parameters
        with torch.device("cpu"):
            arguments = _of_text(module) if "input_ids" in names else _of_latents(module, names)
        if arguments is not None:
            return module, {
                name: x.to(device) if isinstance(x, Tensor) else x
                for name, x in arguments.items()
                if name in names
            }
    raise ValueError("we cannot make up its input: give a small one, as `example={argument: value}`")


def _of_text(model: nn.Module) -> dict[str, Any]:
    """A batch with one row padded on the left. The lowest ids are left out, as they are special tokens."""
    ids = torch.arange(_BATCH * _TOKENS).view(_BATCH, _TOKENS) + 4
    mask = torch.ones_like(ids)
    mask[1, :_PADDING] = 0
    # On a GPU, an id past the vocabulary would lose the device.
    rows = max(
        (x.num_embeddings for x in model.modules() if isinstance(x, nn.Embedding)), default=ids.numel()
    )
    ids %= min(rows, getattr(getattr(model, "config", None), "vocab_size", None) or rows)
    return {"input_ids": ids, "decoder_input_ids": ids, "attention_mask": mask, "use_cache": False}


def _of_latents(model: Any, names: Mapping[str, Any]) -> dict[str, Any] | None:
    """For diffusers' transformers that are called like FLUX, with ids, or like Wan, with a video."""
    config = getattr(model, "config", None)
    if not isinstance(config, Mapping) or not {"hidden_states", "timestep", "encoder_hidden_states"} <= {
        *names
    }:
        return None
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(model.dtype)

    patch, text = config.get("patch_size"), _WAN_TEXT if config.get("image_dim") else 3
    if "img_ids" in names and {"axes_dims_rope", "joint_attention_dim"} <= config.keys():
        ids = torch.randint(128, (text + _TOKENS, len(config["axes_dims_rope"])), generator=generator).float()
        arguments = {
            "hidden_states": random(_BATCH, _TOKENS, config["in_channels"]),
            "encoder_hidden_states": random(_BATCH, text, config["joint_attention_dim"]),
            "pooled_projections": random(_BATCH, config.get("pooled_projection_dim", 0)),
            "guidance": torch.ones(_BATCH) if config.get("guidance_embeds") else None,
            "txt_ids": ids[:text],
            "img_ids": ids[text:],
        }
    elif isinstance(patch, tuple | list) and len(patch) == 3 and "text_dim" in config:
        image = (config.get("pos_embed_seq_len") or 2) // 2, config.get("image_dim") or 0
        frames = 2 if config.get("pos_embed_seq_len") else 1  # the first and the last
        arguments = {
            "hidden_states": random(_BATCH, config["in_channels"], *(2 * size for size in patch)),
            "encoder_hidden_states": random(_BATCH, text, config["text_dim"]),
            "encoder_hidden_states_image": random(_BATCH * frames, *image) if image[1] else None,
        }
    else:
        return None
    return arguments | {"timestep": torch.ones(_BATCH)}
