"""Dumps as ports make them, right and wrong. The frequencies and tables are transformers' own."""

import copy

import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LINEAR = {"rope_type": "linear", "factor": 8.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 4096, "factor": 32.0}
LONGROPE |= {"short_factor": [1 + j / 40 for j in range(32)], "long_factor": [1.1 + j for j in range(32)]}


def config(base=1e4, scaling=None, width=64, **others):
    sizes = {"head_dim": width, "hidden_size": 4 * width, "num_attention_heads": 4, "num_key_value_heads": 2}
    context = 2048 if scaling is DYNAMIC else 131072
    keys = {"model_type": "llama", "rope_theta": base, "max_position_embeddings": context}
    return sizes | keys | ({"rope_scaling": scaling} if scaling else {}) | others


def activations(seq, width=64, batch=1, heads=4, seed=0):
    """With channels of many sizes, outliers, dead channels and a dead pair."""
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(batch, seq, heads, width, generator=random)
    x *= torch.randn(heads, width, generator=random).exp()
    x[..., [width // 2 - 2, width - 1]] += 150
    x[..., [4, 5, width // 2 + 4, width // 2 + 5, 9]] = 0
    x[..., 11] *= 1e-5
    return x


def frequencies(keys, length=1):
    own = copy.deepcopy({key: value for key, value in keys.items() if key != "model_type"})
    module = LlamaRotaryEmbedding(LlamaConfig(**own))
    module(torch.zeros(1), torch.tensor([[length - 1]]))
    return module.inv_freq, module.attention_scaling


def ported(
    x, positions, keys, *, dtype=F32, work=None, pairing="half", written=None, tables=None, start=0, **slips
):
    """`positions` is [batch, seq], or [batch, seq, pairs]. `work` is the dtype of tables and arithmetic."""
    omega, magnitude = frequencies(keys, int(positions.max()) + 1)
    omega, magnitude = slips.get("omega", torch.clone)(omega), slips.get("magnitude", magnitude)
    positions = positions if positions.ndim == 3 else positions[..., None]
    angles = slips.get("angles", torch.clone)(positions.float() * omega.float())[:, :, None].float()
    cos, sin = ((f(angles) * magnitude).to(work or dtype) for f in (torch.cos, torch.sin))
    sin, pairs, result = sin * slips.get("sign", 1), len(omega), x.to(dtype).clone()
    halves = slice(start, start + pairs), slice(start + pairs, start + 2 * pairs)
    neighbours = slice(start, start + 2 * pairs, 2), slice(start + 1, start + 2 * pairs, 2)
    reads, writes = ({"half": halves, "adjacent": neighbours}[p] for p in (pairing, written or pairing))
    u, v = (x.to(dtype)[..., each] for each in reads)
    if tables == "adjacent":
        cos, sin = (t.repeat_interleave(2, -1) for t in (cos, sin))
        return x.to(dtype) * cos + torch.cat([-v, u], -1) * sin
    result[..., writes[0]], result[..., writes[1]] = u * cos - v * sin, v * cos + u * sin
    return result


def dump(model, port=None, *, seq=48, first=0, batch=1, dtype=F32, used=None, seed=0, **options):
    """The arguments of `inspect` for a port that takes `port` for the model's config."""
    positions = (first + torch.arange(seq)).expand(batch, seq)
    x = activations(seq, model["head_dim"], batch, seed=seed).to(dtype)
    after = ported(x, used(positions) if used else positions, port or model, dtype=dtype, **options)
    return {"before": x, "after": after, "model": model, "positions": first}


def changed(given, **changes):
    return given | {key: change(given[key]) for key, change in changes.items()}


def image(axes, model_type="qwen2_vl", dtype=F32, sections=(8, 12, 12)):
    patch = torch.arange(36)
    positions = torch.stack([0 * patch, patch // 6, patch % 6])[:, None] + 5
    model = config(1e6, {"type": "mrope", "mrope_section": list(sections)}, model_type=model_type)
    x = activations(36).to(dtype)
    after = ported(x, positions[axes].movedim(0, -1), config(1e6), dtype=dtype)
    return {"before": x, "after": after, "model": model, "positions": positions}


def padded(counts_padding, dtype=F32):
    positions = (torch.arange(24) - torch.tensor([[0], [5], [9]])).clamp(min=0)
    given = dump(config(), seq=24, batch=3, dtype=dtype, used=None if counts_padding else lambda _: positions)
    return given | {"positions": positions}


def skipping(given, index):
    after = given["after"].clone()
    after[index] = given["before"][index]
    return given | {"after": after}


def normed(x):
    weights = torch.linspace(0.5, 2, x.shape[-1])
    return (torch.nn.functional.rms_norm(x.float(), x.shape[-1:]) * weights).to(x.dtype)


def with_norm(dtype):
    given = dump(config(), dtype=dtype)
    return given | {"after": ported(normed(given["before"]), torch.arange(48)[None], config(), dtype=dtype)}


def swapped(given):
    return given | {"before": given["after"], "after": given["before"]}


PLAIN, L3, QWEN = config(), config(5e5, LLAMA3, 128), config(1e6, YARN, 128)
PHI = config(model_type="phi", partial_rotary_factor=0.5)
GPTJ = config(model_type="gptj", rotary_dim=32)
COHERE = config(8e6, model_type="cohere")
MLA = config(width=96, model_type="deepseek_v3", qk_nope_head_dim=64, qk_rope_head_dim=32)
GEMMA = config(1e6, LINEAR, model_type="gemma3_text", rope_local_base_freq=1e4)
LONG, GROWING = config(scaling=LONGROPE), config(scaling=DYNAMIC)
NARROW = config(width=32)
BLOCKED = [0] * 8 + [1] * 12 + [2] * 12
ADJACENT = {"pairing": "adjacent"}

# Each is made for a dtype.
RIGHT = {
    "plain": lambda d: dump(PLAIN, dtype=d, batch=2),
    "rounded once": lambda d: dump(PLAIN, dtype=d, work=F32),
    "saved as float32": lambda d: changed(
        dump(L3, dtype=d), before=torch.Tensor.float, after=torch.Tensor.float
    ),
    "saved before its cast": lambda d: dump(PHI, NARROW, dtype=d) | {"before": activations(48)},
    "saved as float16": lambda d: changed(
        dump(PLAIN, dtype=d), before=torch.Tensor.half, after=torch.Tensor.half
    ),
    "llama3, long": lambda d: dump(L3, dtype=d, seq=1500),
    "llama3, far": lambda d: dump(L3, dtype=d, first=131000),
    "yarn": lambda d: dump(QWEN, dtype=d, first=40000),
    "linear": lambda d: dump(config(scaling=LINEAR), dtype=d, first=900),
    "dynamic, grown": lambda d: dump(GROWING, dtype=d, first=5000),
    "longrope, short": lambda d: dump(LONG, dtype=d),
    "longrope, long": lambda d: dump(LONG, dtype=d, first=4090),
    "one step": lambda d: dump(L3, dtype=d, seq=1, first=4711),
    "partial": lambda d: dump(PHI, NARROW, dtype=d),
    "partial, adjacent": lambda d: dump(GPTJ, NARROW, dtype=d, **ADJACENT),
    "adjacent": lambda d: dump(COHERE, dtype=d, **ADJACENT),
    "trailing": lambda d: dump(MLA, NARROW, dtype=d, start=64, written="half", **ADJACENT),
    "the span alone": lambda d: dump(NARROW, dtype=d, written="half", **ADJACENT) | {"model": MLA},
    "sliding layer": lambda d: dump(GEMMA, PLAIN, dtype=d),
    "full layer": lambda d: dump(GEMMA, config(1e6, LINEAR), dtype=d),
    "image": lambda d: image(BLOCKED, dtype=d),
    "left-padded": lambda d: padded(False, d),
    "trailing, in place": lambda d: dump(MLA, NARROW, dtype=d, start=64, **ADJACENT),
}
# With the cause, and words of the reason.
WRONG = {
    "adjacent": (lambda d: dump(PLAIN, dtype=d, **ADJACENT), "pairing", "adjacent"),
    "halves": (lambda d: dump(COHERE, dtype=d, seq=1, first=77), "pairing", "halves"),
    "adjacent, other base": (
        lambda d: dump(L3, config(width=128), dtype=d, **ADJACENT),
        "pairing",
        "adjacent",
    ),
    "the slowest pairs stand still": (
        lambda d: dump(L3, dtype=d, seq=3000, omega=lambda w: w * (torch.arange(64) < 56)),
        "frequency",
        "does not rotate pairs 56 to",
    ),
    "adjacent tables": (lambda d: dump(PLAIN, dtype=d, tables="adjacent"), "pairing", "laid out"),
    "rewritten": (lambda d: dump(COHERE, dtype=d, written="half", **ADJACENT), "pairing", "writes half"),
    "sign": (lambda d: dump(PLAIN, dtype=d, sign=-1), "direction", "swapped"),
    "sign under yarn": (lambda d: dump(QWEN, dtype=d, sign=-1), "direction", "wrong way"),
    "swapped": (lambda d: swapped(dump(QWEN, dtype=d)), "direction", "are swapped"),
    "usual base": (lambda d: dump(config(5e5), PLAIN, dtype=d), "frequency", "10,000"),
    "other base": (lambda d: dump(config(1e6), config(5e5), dtype=d), "frequency", "is 500,000"),
    "other base, one step": (
        lambda d: dump(PLAIN, config(5e4), dtype=d, seq=1, first=9000),
        "frequency",
        "50,000",
    ),
    "exponent": (lambda d: dump(PLAIN, dtype=d, omega=torch.sqrt), "frequency", "exponent"),
    "exponent by head": (
        lambda d: dump(PHI, PLAIN, dtype=d, omega=lambda w: w[:16]),
        "frequency",
        "head_dim",
    ),
    "no llama3": (lambda d: dump(L3, config(5e5, width=128), dtype=d, seq=600), "frequency", "not applied"),
    "no llama3, one step": (
        lambda d: dump(L3, config(5e5, width=128), dtype=d, seq=1, first=20000),
        *("frequency", "not applied"),
    ),
    "no yarn": (lambda d: dump(QWEN, config(1e6, width=128), dtype=d, seq=600), "frequency", "not applied"),
    "no linear": (lambda d: dump(config(scaling=LINEAR), PLAIN, dtype=d), "frequency", "not applied"),
    "no dynamic": (lambda d: dump(GROWING, PLAIN, dtype=d, first=3000), "frequency", "not applied"),
    "other factor": (
        lambda d: dump(L3, config(5e5, LLAMA3 | {"factor": 32.0}, 128), dtype=d, first=9000),
        *("frequency", "factor 32"),
    ),
    "other scaling": (lambda d: dump(L3, config(5e5, LINEAR, 128), dtype=d), "frequency", "linear"),
    "needless scaling": (lambda d: dump(PLAIN, config(scaling=LINEAR), dtype=d), "frequency", "linear"),
    "short factors": (
        lambda d: dump(LONG, dtype=d, first=5000, omega=lambda _: frequencies(LONG)[0]),
        *("frequency", "short_factor"),
    ),
    "wrong layer type": (
        lambda d: dump(GEMMA, PLAIN, dtype=d) | {"part": "full_attention"},
        "frequency",
        "10,000",
    ),
    "no magnitude": (lambda d: dump(QWEN, dtype=d, magnitude=1.0), "magnitude", "not applied"),
    "magnitude twice": (lambda d: dump(QWEN, dtype=d, magnitude=1.13863**2), "magnitude", "twice"),
    "one off": (lambda d: dump(PLAIN, dtype=d, used=lambda p: p + 1), "position", "+1"),
    "one off, far": (lambda d: dump(L3, dtype=d, seq=8, first=50000, used=lambda p: p - 1), "position", "-1"),
    "one off, one step": (
        lambda d: dump(L3, dtype=d, seq=1, first=4095, used=lambda p: p + 1),
        "position",
        "4,096",
    ),
    "one off, linear": (
        lambda d: dump(config(scaling=LINEAR), dtype=d, used=lambda p: p + 1),
        "position",
        "+1",
    ),
    "offset lost": (lambda d: dump(PLAIN, dtype=d, first=300, used=lambda p: p - 300), "position", "-300"),
    "step at zero": (
        lambda d: dump(PLAIN, dtype=d, seq=1, first=300, used=lambda p: 0 * p),
        "position",
        "zero",
    ),
    "wraps": (lambda d: dump(PLAIN, dtype=d, seq=4300, used=lambda p: p % 4096), "position", "token 4096"),
    "clamped": (
        lambda d: dump(PLAIN, dtype=d, seq=2200, used=lambda p: p.clamp(max=2047)),
        "position",
        "clamped",
    ),
    "padding counted": (lambda d: padded(True, d), "position", "index"),
    "bfloat16 positions": (
        lambda d: dump(L3, dtype=d, seq=700, used=lambda p: p.to(BF16)),
        "angle-precision",
        "bfloat16",
    ),
    "float16 positions": (
        lambda d: dump(PLAIN, dtype=d, first=4000, used=lambda p: p.to(F16)),
        "angle-precision",
        "float16",
    ),
    "cast inv_freq": (
        lambda d: dump(L3, dtype=d, seq=200, omega=lambda w: w.to(BF16)),
        "angle-precision",
        "inv_freq",
    ),
    "cast inv_freq, one step": (
        lambda d: dump(config(1e6), dtype=d, seq=1, first=30000, omega=lambda w: w.to(F16)),
        *("angle-precision", "inv_freq"),
    ),
    "bfloat16 angles": (
        lambda d: dump(PLAIN, dtype=d, seq=200, angles=lambda a: a.to(BF16)),
        "angle-precision",
        "bits",
    ),
    "whole head": (lambda d: dump(PHI, PLAIN, dtype=d), "span", "0 to 63"),
    "half the head": (lambda d: dump(PLAIN, NARROW, dtype=d), "span", "0 to 31"),
    "half the head, adjacent": (
        lambda d: dump(COHERE, config(8e6, width=32), dtype=d, **ADJACENT),
        "span",
        "32",
    ),
    "whole head, adjacent": (
        lambda d: dump(GPTJ, PLAIN, dtype=d, **ADJACENT),
        "span",
        "not channels 0 to 31",
    ),
    "leading span": (lambda d: dump(MLA, NARROW, dtype=d, written="half", **ADJACENT), "span", "channel 0"),
    "one axis": (lambda d: image([0] * 32, dtype=d), "axis", "axis 0"),
    "axes exchanged": (lambda d: image([0] * 8 + [2] * 12 + [1] * 12, dtype=d), "axis", "axis 2"),
    "axes in turns": (lambda d: image([0, 1, 2] * 10 + [0, 0], dtype=d), "axis", "axis"),
    "not rotated": (lambda d: skipping(dump(PLAIN, dtype=d), ...), "unwritten", "does not rotate"),
    "one head of one token": (
        lambda d: skipping(dump(PLAIN, dtype=d, seq=3000), (0, 1777, 2)),
        "unwritten",
        "1777",
    ),
    "a norm between": (with_norm, "norm", "before the rotation"),
    "a norm after": (lambda d: changed(dump(PLAIN, dtype=d), after=normed), "norm", "after the rotation"),
    "in place, other base": (
        lambda d: dump(MLA, config(5e4, width=32), dtype=d, start=64, **ADJACENT),
        *("frequency", "50,000"),
    ),
    "in place, leading": (lambda d: dump(MLA, NARROW, dtype=d, **ADJACENT), "span", "64"),
    "no sine": (lambda d: dump(PLAIN, dtype=d, sign=0), "magnitude", "complex table"),
    "sliding, sign": (lambda d: dump(GEMMA, PLAIN, dtype=d, sign=-1), "direction", "wrong way"),
    "sliding, magnitude": (lambda d: dump(GEMMA, PLAIN, dtype=d, magnitude=0.125), "magnitude", "softmax"),
    "sliding, scaled": (lambda d: dump(GEMMA, config(scaling=LINEAR), dtype=d), "frequency", "as linear"),
    "sliding as full": (
        lambda d: dump(GEMMA, config(1e6, LINEAR), dtype=d) | {"part": "sliding_attention"},
        *("frequency", "RoPE of full_attention"),
    ),
    "axes in blocks": (
        lambda d: image([0] * 16 + [1] * 8 + [2] * 8, "qwen3_vl", d, [16, 8, 8]),
        "axis",
        "blocks",
    ),
}
