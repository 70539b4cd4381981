"""The adapters for ck_tile's header and onnxruntime's ComplexMul, on stand-ins for those two files."""

from unittest.mock import Mock

import pytest
import torch

import rope_bench
from rope_backends._adapters import complex_mul
from rope_backends._adapters.ck_tile import CkTileBackend
from rope_bench._cases.resolve import resolve
from rope_bench._checks.subject import open_subject
from rope_bench._checks.trial import run_trial

HEADER = """
#include "ck_tile/core.hpp"
namespace ck_tile {
template <typename T, typename C>
CK_TILE_HOST void reference_batched_rotary_position_embedding(const HostTensor<T>& x,
    const HostTensor<T>& cos, const HostTensor<T>& sin, bool adjacent, HostTensor<T>& y, bool one_row) {
  const size_t pairs = cos.get_length(1);
  y.ForEach([&](auto& self, auto at) {
    const size_t n = at[0], t = at[1], d = at[2], row = one_row ? 0 : t;
    if (d >= 2 * pairs) return void(self(at) = x(at));
    const size_t j = adjacent ? d / 2 : d % pairs, first = adjacent ? 2 * j : j;
    const C u = x(n, t, first), v = x(n, t, first + (adjacent ? 1 : pairs)), c = cos(row, j), s = sin(row, j);
    self(at) = type_convert<T>(d == first ? u * c - v * s : u * s + v * c);
  });
}
}
"""
# It runs on the host, and reads the strides as onnxruntime means them: in real numbers.
PRODUCT = """
#include "complex_mul.h"
#define cudaGetLastError() cudaSuccess
namespace onnxruntime::contrib::cuda {
template <typename T>
void ComplexMul_Impl(STREAM int32_t rank, const TArray<int64_t>*, const T* a, const TArray<int64_t>* steps,
    const T* b, const TArray<fast_divmod>* divisors, const fast_divmod&, const fast_divmod&, T* out,
    int64_t count, int64_t, int64_t b_size, bool conjugate) {
  for (int n = 0; n < count; n += 2) {
    int at = rank < 0 ? n % b_size : 0, rest = n, index;
    for (int axis = 0; axis < rank; axis++) {
      (*divisors)[axis].divmod(int(rest), index, rest);
      at += index * (*steps)[axis];
    }
    const T c = b[at], s = conjugate ? -b[at + 1] : b[at + 1];
    out[n] = a[n] * c - a[n + 1] * s;
    out[n + 1] = a[n] * s + a[n + 1] * c;
  }
}
}
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "built"))


def failing(subject, cases):
    assert all(map(subject.scope.supports, cases))
    return [case for case in cases if run_trial(subject, case, False).symptoms]


def ck_tile(folder, text):
    (path := folder / "reference.hpp").write_text(text, encoding="utf-8-sig", newline="\r\n")
    return open_subject(CkTileBackend(str(path)), None, None, None)


def test_ck_tile_gets_both_pairings_and_each_kind_of_table_and_is_rebuilt_when_it_changes(tmp_path):
    cases = [
        resolve({"source": source, "pairing": pairing, "dtype": dtype, "k_heads": 2, "rotary_dim": 24})
        for source in ("table", "one-row", "batch-table")
        for pairing in ("half", "adjacent")
        for dtype in ("float16", "bfloat16", "float32", "float64")
    ]
    others = [resolve({"layout": layout}) for layout in ("strided", "heads-first", "expanded")]
    assert failing(ck_tile(tmp_path, HEADER), [*cases, *others, resolve({"batch": 0})]) == []
    swapped = ck_tile(tmp_path, HEADER.replace("one_row ? 0 : t", "0"))
    assert failing(swapped, cases) == [case for case in cases if case.source != "one-row"]


def test_a_file_that_does_not_fit_is_unavailable_and_not_failed(tmp_path):
    with pytest.raises(rope_bench.Unavailable, match=r"(?s)does not fit reference\.hpp.*error"):
        ck_tile(tmp_path, "int other();")


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "absent++ -O1")
    with pytest.raises(rope_bench.Unavailable, match=r"absent\+\+ was not found"):
        ck_tile(tmp_path, HEADER)


@pytest.mark.nvcc
@pytest.mark.parametrize("stream", ["", "cudaStream_t,"])
def test_complex_mul_gets_each_broadcast_with_or_without_a_stream(stream, tmp_path, monkeypatch):
    monkeypatch.setattr(complex_mul, "nvidia_gpu", lambda _: "cpu")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock(return_value=Mock(cuda_stream=0)))
    monkeypatch.setattr(torch.cuda, "default_stream", default := Mock())
    (path := tmp_path / "product.cu").write_text(PRODUCT.replace("STREAM", stream))
    subject = open_subject(complex_mul.ComplexMulBackend(str(path)), None, None, None)
    axes = [
        {"source": source, "layout": layout, "conjugate": conjugate}
        for source in ("table", "batch-table", "one-row", "head-table")
        for layout in ("contiguous", "heads-first", "seq-first")
        for conjugate in (False, True)
    ]
    axes += [{"dtype": "float16", "k_heads": 2}, {"backward": True}, {"seq": 0}, {"seq": 1, "head_dim": 2}]
    assert failing(subject, [resolve({"pairing": "adjacent", **own}) for own in axes]) == []
    assert default.return_value.wait_stream.called == (not stream)
