"""For parameters that have other projects' names: which of ours they are, and a wrapper that says so."""

import difflib
from collections.abc import Sequence
from inspect import Parameter

from rope_bench._bindings.parameters import KNOWN
from rope_bench._errors import UsageError

_ELSEWHERE = {
    "x": "t input tensor hidden_states src",
    "q": "query xq query_states queries",
    "k": "key xk key_states keys",
    "qkv": "mixed_qkv",
    "out": "output dst y",
    "cos": "cos_cache cos_cached cos_table freqs_cos",
    "sin": "sin_cache sin_cached sin_table freqs_sin",
    "cos_sin_cache": "cos_sin cache",
    "positions": "position_ids pos_ids pos position input_pos",
    "offsets": "seqlen_offsets start_positions offset",
    "cu_seqlens": "indptr",
    "head_dim": "head_size",
    "heads": "num_heads n_heads num_heads_q num_q_heads n_head",
    "k_heads": "num_kv_heads n_kv_heads num_heads_k num_heads_v num_key_value_heads",
    "rotary_dim": "rot_dim n_dims n_rot dims",
    "base": "theta rope_theta freq_base",
    "magnitude": "mscale attn_factor attention_scaling",
    "interleaved": "interleave is_interleaved rotary_interleaved traditional is_gptj",
    "not interleaved": "is_neox is_neox_style neox",
    "sections": "mrope_section",
    "alternating": "mrope_interleaved",
    "conjugate": "conj",
}
_OURS = {theirs: ours for ours, names in _ELSEWHERE.items() for theirs in names.split()}


def misnamed(function: str, parameters: Sequence[Parameter], in_python: bool) -> UsageError:
    """`parameters` are those that need a value, and some of their names are unknown."""
    meant = {parameter.name: _meant(parameter.name) for parameter in parameters}
    problems = [
        f"unknown parameter {name!r}; did you mean {ours!r}?"
        if ours
        else UsageError.unknown("parameter", name, KNOWN)
        for name, ours in meant.items()
        if name not in KNOWN
    ]
    names = dict.fromkeys(ours.removeprefix("not ") for ours in meant.values() if ours)
    arguments = (
        f"{p.name}=" * (p.kind is not p.POSITIONAL_ONLY) + (meant[p.name] or "...") for p in parameters
    )
    lines = [f"{function}: {problem}" for problem in problems]
    lines[-1] += " (any other parameter needs a default)" * in_python
    advice = [
        "Test this wrapper, with options such as order or inplace:",
        "",
        "@rope_bench.kernel()",
        f"def wrapper({', '.join(names)}):",
        f"    return {function}({', '.join(arguments)})",
    ]
    # A mere typo needs no wrapper.
    foreign = any(name.lower() in _OURS for name in meant)
    return UsageError("\n".join(lines + advice * (in_python and foreign)))


def _meant(name: str) -> str:
    word = name.lower()
    return _OURS.get(word) or next(iter(difflib.get_close_matches(word, KNOWN, n=1, cutoff=0.75)), "")
