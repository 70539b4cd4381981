"""Tiny transformers models, as they come and with the mistakes that people make in them."""

import copy
import sys

import torch
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
SIZES |= {"intermediate_size": 32, "vocab_size": 64, "max_position_embeddings": 8192, "head_dim": 32}
SIZES |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
ORIGINAL = {"original_max_position_embeddings": 2048}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.25] * 16, "long_factor": [4.5] * 16, **ORIGINAL}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
LATENT = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "head_dim": 16, "num_key_value_heads": 2}
LATENT |= {"q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 16}
IN_HALVES = {"rope_interleave": False}
TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}


def model(family="llama", scaling=None, dtype=torch.float32, **settings):
    keys = SIZES | settings | ({"rope_parameters": scaling | {"rope_theta": 5e4}} if scaling else {})
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(keys))
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def with_tables(own, **changes):
    tables = own.model.rotary_emb
    for name, change in changes.items():
        setattr(tables, name, change(getattr(tables, name)))
    return own


def with_positions(own, change):
    def hook(module, args, kwargs):
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": change(kwargs["position_ids"])}
        return (args[0], change(args[1]), *args[2:]), kwargs

    own.model.rotary_emb.register_forward_pre_hook(hook, with_kwargs=True)
    return own


def with_rotation(own, rotate):
    """In the last layer alone."""
    attention = [module for module in own.modules() if type(module).__name__.endswith("Attention")][-1]
    names = vars(sys.modules[type(attention).__module__])
    right = names["apply_rotary_pos_emb"]
    attention.register_forward_pre_hook(lambda *_: names.update(apply_rotary_pos_emb=rotate))
    attention.register_forward_hook(lambda *_: names.update(apply_rotary_pos_emb=right), always_call=True)
    return own


def restated(own, **keys):
    """Its config is changed too late, as by a library that misreads it."""
    own.config.rope_parameters = own.config.rope_parameters | keys
    return own


def _adjacent(q, k, cos, sin):
    halves = (each.unflatten(-1, (-1, 2)).mT.flatten(-2) for each in (q, k))
    return [each.unflatten(-1, (2, -1)).mT.flatten(-2) for each in apply_rotary_pos_emb(*halves, cos, sin)]


def _adjacent_tables(q, k, cos, sin):
    return apply_rotary_pos_emb(q, k, *(each[..., :16].repeat_interleave(2, -1) for each in (cos, sin)))


def _with_k(change, family="llama"):
    def rotate(*args):
        q, k = apply_rotary_pos_emb(*args)
        return q, change(k)

    return lambda dtype: with_rotation(model(family, YARN, dtype, num_key_value_heads=2), rotate)


def _written_adjacent(*args):
    return [each.unflatten(-1, (2, -1)).mT.flatten(-2) for each in apply_rotary_pos_emb(*args)]


def _loses_the_rest(q, k, cos, sin):
    turned = apply_rotary_pos_emb(q[..., : cos.shape[-1]], k[..., : cos.shape[-1]], cos, sin)
    return [torch.nn.functional.pad(each, (0, q.shape[-1] - cos.shape[-1])) for each in turned]


def _scaled_first(dtype):
    def rotate(q, k, cos, sin):
        return _written_adjacent(0.25 * q, k, cos, sin)

    return with_rotation(model(scaling=YARN, dtype=dtype), rotate)


def _one_norm_for_both(dtype):
    own = model("qwen3", dtype=dtype)
    for layer in own.model.layers:
        layer.self_attn.k_norm = layer.self_attn.q_norm
    return own


def _never_shrinks(dtype):
    return with_tables(model(scaling=DYNAMIC, dtype=dtype), original_max_seq_len=lambda _: 0)


def _rotates_every_layer(dtype):
    own = model("smollm3", dtype=dtype, no_rope_layers=[1, 0])
    own.model.layers[1].self_attn.use_rope = True
    return own


def _one_base_for_all(dtype):
    own = model("gemma3_text", dtype=dtype, **TWO_KINDS)
    return with_tables(own, sliding_attention_inv_freq=lambda _: own.model.rotary_emb.full_attention_inv_freq)


def _short_factors_always(dtype):
    own = model(scaling=LONGROPE, dtype=dtype)
    return with_tables(own, rope_type=lambda _: "default")


def _late_norm(dtype):
    own = model("hunyuan_v1_dense", dtype=dtype)
    for layer in own.model.layers:
        for norm in (layer.self_attn.query_layernorm, layer.self_attn.key_layernorm):
            norm.weight.data += torch.rand(32)
    return own, own.config.to_dict() | {"model_type": "qwen3"}


# Each is made for a dtype.
RIGHT = {
    "llama": lambda d: model(dtype=d),
    "llama3": lambda d: model(scaling=LLAMA3, dtype=d),
    "yarn": lambda d: model("qwen2", YARN, d),
    "dynamic": lambda d: model(scaling=DYNAMIC, dtype=d),
    "longrope": lambda d: model("phi3", LONGROPE, d, **ORIGINAL),
    "linear": lambda d: model("mistral", {"rope_type": "linear", "factor": 4.0}, d),
    "normed": lambda d: model("qwen3", dtype=d),
    "normed over the token": lambda d: model("olmo2", dtype=d),
    "two bases": lambda d: model("gemma3_text", dtype=d, **TWO_KINDS),
    "partial": lambda d: model("gpt_neox", dtype=d),
    "adjacent": lambda d: model("cohere", dtype=d),
    "partial and adjacent": lambda d: model("glm4", dtype=d),
    "latent": lambda d: model("deepseek_v3", YARN, d, **LATENT),
    "a layer without": lambda d: model("smollm3", dtype=d, no_rope_layers=[1, 0]),
}
# Right, though they look like those below.
UNUSUAL = {
    "scaled, and written in another order": _scaled_first,
    "one norm for both": _one_norm_for_both,
    "q and k written in another order": lambda d: with_rotation(model(dtype=d), _written_adjacent),
}
# Each does the same to every token, so it shows only against what the projections gave. With the cause.
DISTURBED = {
    "reordered first": (lambda d: with_rotation(model(dtype=d), apply_rotary_pos_emb_interleave), "pairing"),
    "latent, reordered against its config": (
        lambda d: (own := model("deepseek_v3", YARN, d, **LATENT), own.config.to_dict() | IN_HALVES),
        "pairing",
    ),
    "k alone written in another order": (
        _with_k(lambda k: k.unflatten(-1, (2, -1)).mT.flatten(-2)),
        "pairing",
    ),
    "k shifted by a channel": (
        lambda d: with_rotation(
            model(dtype=d), lambda q, k, *tables: apply_rotary_pos_emb(q, k.roll(1, -1), *tables)
        ),
        "unknown",
    ),
    "a head left at zero": (_with_k(lambda k: k * torch.tensor([1, 0])[:, None, None]), "unwritten"),
    "one head for all": (_with_k(lambda k: k[:, :1].expand_as(k), "qwen3"), "unknown"),
    "the rest left at zero": (
        lambda d: with_rotation(model("gpt_neox", dtype=d), _loses_the_rest),
        "unwritten",
    ),
    "k from q": (
        lambda d: with_rotation(
            model("qwen3", dtype=d, num_key_value_heads=2), lambda q, k, *t: apply_rotary_pos_emb(q, q, *t)
        ),
        "layout",
    ),
    "exchanged": (
        lambda d: with_rotation(
            model(dtype=d, num_key_value_heads=2), lambda *args: apply_rotary_pos_emb(*args)[::-1]
        ),
        "layout",
    ),
    "not a number": (lambda d: with_tables(model(dtype=d), inv_freq=lambda w: w * torch.nan), "unknown"),
}
# With the cause.
WRONG = {
    "cast": (lambda d: model(scaling=LLAMA3).to(torch.bfloat16), "angle-precision"),
    "halved": (lambda d: model("qwen3").half(), "angle-precision"),
    "bfloat16 positions": (
        lambda d: with_positions(model(dtype=d), lambda p: p.bfloat16()),
        "angle-precision",
    ),
    "other base": (lambda d: restated(model(dtype=d), rope_theta=5e5), "frequency"),
    "no llama3": (lambda d: restated(model(dtype=d), **LLAMA3), "frequency"),
    "no dynamic": (lambda d: restated(model(dtype=d), **DYNAMIC), "frequency"),
    "never shrinks": (_never_shrinks, "frequency"),
    "short factors always": (_short_factors_always, "frequency"),
    "one base for all": (_one_base_for_all, "frequency"),
    "no magnitude": (
        lambda d: with_tables(model("qwen2", YARN, d), attention_scaling=lambda _: 1.0),
        "magnitude",
    ),
    "one off": (lambda d: with_positions(model(dtype=d), lambda p: p + 1), "position"),
    "decodes one off": (
        lambda d: with_positions(model(dtype=d), lambda p: p + (p.shape[1] == 1)),
        "position",
    ),
    "decodes at zero": (lambda d: with_positions(model(dtype=d), lambda p: p * (p.shape[1] > 1)), "position"),
    "counts the padding": (
        lambda d: with_positions(model(dtype=d), lambda p: p[:1].expand_as(p)),
        "position",
    ),
    "ignores positions": (
        lambda d: with_positions(model(dtype=d), lambda p: torch.arange(p.shape[1])[None]),
        "position",
    ),
    "clamped": (lambda d: with_positions(model(dtype=d), lambda p: p.clamp(max=2047)), "position"),
    "wraps": (lambda d: with_positions(model(dtype=d), lambda p: p % 4096), "position"),
    "adjacent": (lambda d: with_rotation(model(dtype=d), _adjacent), "pairing"),
    "adjacent tables": (lambda d: with_rotation(model(dtype=d), _adjacent_tables), "pairing"),
    "sign": (
        lambda d: with_rotation(model(dtype=d), lambda q, k, cos, sin: apply_rotary_pos_emb(q, k, cos, -sin)),
        "direction",
    ),
    "cos for sin": (
        lambda d: with_rotation(model(dtype=d), lambda q, k, cos, sin: apply_rotary_pos_emb(q, k, sin, cos)),
        "direction",
    ),
    "k left alone": (
        lambda d: with_rotation(model(dtype=d), lambda q, k, *t: (apply_rotary_pos_emb(q, k, *t)[0], k)),
        "unwritten",
    ),
    "rotated twice": (
        lambda d: with_rotation(
            model(dtype=d), lambda q, k, *t: apply_rotary_pos_emb(*apply_rotary_pos_emb(q, k, *t), *t)
        ),
        "frequency",
    ),
    "too narrow": (lambda d: restated(model("gpt_neox", dtype=d), partial_rotary_factor=0.5), "span"),
    "too narrow, adjacent": (lambda d: restated(model("glm4", dtype=d), partial_rotary_factor=1.0), "span"),
    "rotates every layer": (_rotates_every_layer, "span"),
    "late norm": (_late_norm, "norm"),
}
