"""The adapters that take one Python file of a large package, on stand-ins for those files."""

import sys
from dataclasses import replace

import pytest

from rope_backends._adapters.megatron import MegatronBackend
from rope_backends._adapters.vllm_scales import VllmIndexer, VllmInverse
from rope_bench import Unavailable
from rope_bench._cases.planning import plan
from rope_bench._cases.resolve import resolve, vary
from rope_bench._cases.selection import select
from rope_bench._checks.subject import open_subject
from rope_bench._checks.trial import run_trial

pytest.importorskip("triton")

GROUPED_QKV = """
import torch
from megatron.core.utils import null_decorator

def fused_qkv_qknorm_rope(qkv, angles, k_angles, q_weight, k_weight, per_group, eps, zero_centred):
    def one(x, weight):
        x = torch.nn.functional.rms_norm(x, x.shape[3:], weight + zero_centred, eps)
        u, v = x.chunk(2, -1)
        turn = angles[: len(x), None, None]
        return x * turn.cos() + torch.cat([-v, u], -1) * turn.sin()

    heads = qkv.unflatten(3, (per_group + 2, -1))
    q, k, v = heads[:, :, :, :-2].flatten(2, 3), heads[:, :, :, -2], heads[:, :, :, -1]
    return one(q, q_weight), one(k, k_weight), v.clone()
"""
INDEXER = """
import torch
from vllm.model_executor.warmup.jit_warmup import kernel_launcher
from vllm.model_executor.warmup.jit_warmup_triton_helper import VllmTritonJitKernel

class Kernel:
    arg_names = ["pos_ptr", "q_ptr", "table_ptr", "weights_ptr", "codes_ptr", "out_ptr", "LARGEST", "unused"]

    def __getitem__(self, grid):
        return self.run

    def run(self, pos_ptr, q_ptr, table_ptr, weights_ptr, codes_ptr, out_ptr, LARGEST):
        turn, y = torch.complex(*table_ptr[pos_ptr, None].float().chunk(2, -1)), q_ptr.float()
        torch.view_as_complex(y[..., -2 * turn.shape[-1] :].unflatten(-1, (-1, 2))).mul_(turn)
        scales = (y.abs().amax(-1).clamp(min=1e-4) / LARGEST).log2().ceil().exp2()
        codes_ptr.copy_(y / scales[..., None])
        out_ptr.copy_(weights_ptr * scales)

class Owner(VllmTritonJitKernel["key"]):
    kernel = Kernel()

    @kernel_launcher
    def __call__(self, positions, q, table, weights, first, second, codes, out, *, fp8_max, use_fnuz):
        return (1,), {"pos_ptr": positions, "LARGEST": fp8_max}

_FUSED_INDEXER_Q_ROPE_QUANT_TRITON_KERNEL = Owner()
"""


@pytest.fixture
def opened(tmp_path):
    def of(backend, text, **options):
        (path := tmp_path / "lone.py").write_text(text)
        return open_subject(backend(str(path), **options), "cpu", None, None)

    return of


@pytest.mark.parametrize("backward", [False, True])
def test_megatron_gets_its_heads_in_groups(opened, backward):
    axes = {"norm": "head", "table_of": "angles", "heads": 6, "k_heads": 2, "backward": backward}
    assert not run_trial(opened(MegatronBackend, GROUPED_QKV), resolve(axes)).symptoms
    assert "megatron.core.utils" not in sys.modules


def test_megatron_is_timed_only_where_the_adapter_copies_nothing(opened):
    subject = opened(MegatronBackend, GROUPED_QKV, timed=True)
    on_a_gpu = replace(subject.scope, device_kind="gpu", interpreted=False)
    cases = [each.case for each in plan(select("perf", ["train"]).grids, on_a_gpu) if not each.unsupported]
    assert [(case.k_heads, case.layout) for case in cases] == [(1, "packed-qkv"), (1, "seq-first")]
    for case in cases:
        assert not run_trial(subject, vary(case, dtype="float32", batch=2, seq=3)).symptoms


def test_vllms_indexer_is_launched_from_its_own_description(opened):
    subject = opened(VllmIndexer, INDEXER)
    cases = [each.case for each in plan(select("verify", ["smoke"]).grids, subject.scope)][:4]
    assert cases and not any(run_trial(subject, case, False).symptoms for case in cases)


@pytest.mark.parametrize("backend", [MegatronBackend, VllmIndexer, VllmInverse])
@pytest.mark.parametrize("text", ["", "from vllm.platforms import something_new"])
def test_a_file_that_the_adapter_does_not_fit_is_unavailable(tmp_path, backend, text):
    (path := tmp_path / "lone.py").write_text(text)
    with pytest.raises(Unavailable, match="does not fit"):
        backend(str(path)).open("cpu")
