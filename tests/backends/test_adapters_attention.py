"""The adapters of kernels that append or attend: onnxruntime itself, and stand-ins for those of a GPU."""

import sys
import types
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from rope_backends._adapters import flash_attn_kvcache, flashinfer_attention
from rope_backends._adapters.onnxruntime_attention import GroupQueryAttentionBackend
from rope_backends._adapters.xformers import XformersBackend
from rope_backends._torch import TorchBackend
from rope_bench._cases.planning import plan
from rope_bench._cases.suite import load_suite
from rope_bench._checks.subject import open_subject
from rope_bench._checks.trial import run_trial
from rope_bench._interpreter import interpret_triton
from rope_reference import append_to_cache, attention, rotate


def passing_cases(backend, count=24, **axes):
    subject = open_subject(backend, "cpu", None, None)
    grid = load_suite("attention").grids[0].with_axes(axes)
    cases = [planned.case for planned in plan([grid], subject.scope)][:count]
    assert {case: found for case in cases if (found := run_trial(subject, case).symptoms)} == {}
    return lambda axis: {getattr(case, axis) for case in cases}


def numbers(*tensors):
    return [x.double().numpy() for x in tensors]


def test_our_torch_backend_passes_in_every_form():
    values = passing_cases(TorchBackend(), 40)
    for axis in ("append", "attention", "paged", "causal", "unmasked_queries", "cache_holds", "norm"):
        assert len(values(axis)) == 2


def test_onnxruntimes_group_query_attention_passes():
    pytest.importorskip("onnxruntime")
    values = passing_cases(GroupQueryAttentionBackend())
    assert values("pairing") == {"half", "adjacent"} and values("dtype") == {"float32", "float16"}


def test_xformers_passes():
    if not find_spec("xformers"):
        pytest.skip("xformers is not installed")
    interpret_triton()
    values = passing_cases(XformersBackend(), 8, batch=(2,), seq=(2,))
    assert values("pairing") == {"half", "adjacent"} and values("scaling") == {"none", "linear", "llama3"}


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0,
    return_softmax_lse=False,
):  # fmt: skip
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    assert len(rotary_cos) >= capacity and rotary_cos.is_contiguous() and cache_seqlens.dtype == torch.int32
    assert block_table is None or (k_cache.shape[1] % 256 == 0 and block_table.dtype == torch.int32)

    def turned(x, rows):
        tables = numbers(rotary_cos[rows][:, :, None], rotary_sin[rows][:, :, None])
        return rotate(*numbers(x), *tables, pairing="adjacent" if rotary_interleaved else "half")

    own = cache_seqlens[:, None] + torch.arange(q.shape[1])
    for cache, new in ((k_cache, turned(k, own)), (v_cache, *numbers(v))):
        cache.copy_(torch.tensor(append_to_cache(*numbers(cache), new, cache_seqlens, block_table)))
    held = *numbers(k_cache, v_cache), own[:, -1] + 1, block_table
    output = attention(
        turned(q, own if causal else own[:, :1]), *held, causal=causal, softmax_scale=softmax_scale
    )
    return torch.tensor(output).to(q.dtype)


def test_flash_attention_is_called_as_it_documents(monkeypatch):
    library = types.SimpleNamespace(__version__="2.8.3", flash_attn_with_kvcache=flash_attn_with_kvcache)
    monkeypatch.setitem(sys.modules, "flash_attn", library)
    monkeypatch.setattr(flash_attn_kvcache, "nvidia_gpu", lambda _: "cpu")
    values = passing_cases(flash_attn_kvcache.FlashAttnKvCacheBackend(), 16)
    assert values("paged") == values("causal") == {False, True} and len(values("pairing")) == 2


def single_prefill(
    q, k, v, causal=False, pos_encoding_mode="NONE", sm_scale=None, rope_scale=1, rope_theta=1e4
):
    assert pos_encoding_mode == "ROPE_LLAMA" and all(x.is_contiguous() for x in (q, k, v))
    pairs = q.shape[-1] // 2
    angles = np.arange(len(k))[None, :, None, None] / rope_scale * rope_theta ** -(np.arange(pairs) / pairs)
    queries, keys = (
        rotate(*numbers(x[None]), np.cos(angles)[:, -len(x) :], np.sin(angles)[:, -len(x) :]) for x in (q, k)
    )
    output = attention(queries, keys, *numbers(v[None]), [len(k)], causal=causal, softmax_scale=sm_scale)
    return torch.tensor(output[0]).to(q.dtype)


def test_flashinfer_is_called_as_it_documents(monkeypatch):
    library = types.SimpleNamespace(
        __version__="0.6.3",
        single_prefill_with_kv_cache=single_prefill,
        single_decode_with_kv_cache=lambda q, k, v, **options: single_prefill(q[None], k, v, **options)[0],
    )
    monkeypatch.setitem(sys.modules, "flashinfer", library)
    monkeypatch.setattr(flashinfer_attention, "nvidia_gpu", lambda _: "cpu")
    values = passing_cases(flashinfer_attention.FlashInferAttentionBackend(), 16)
    assert values("seq") > {1} and values("scaling") == {"none", "linear"} and len(values("causal")) == 2
