"""A CUDA kernel that fills `out`: rope-bench verify -b examples/cuda_kernel.py:rope"""

import torch
from torch.utils.cpp_extension import load_inline

import rope_bench

KERNEL = r"""
#include <cstdint>

struct View { float* data; int64_t batch, seq, head, channel; };

// One thread a channel: those of the first half turn a pair, and those past the span copy.
__global__ void rope(View x, View y, const float* cos, const float* sin,
                     int64_t count, int64_t seq, int64_t heads, int dim, int pairs) {
  const int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x, row = i / dim;
  if (i >= count) return;
  const int64_t c = i % dim, h = row % heads, s = row / heads % seq, b = row / heads / seq;
  const float* from = x.data + b * x.batch + s * x.seq + h * x.head;
  float* to = y.data + b * y.batch + s * y.seq + h * y.head;
  if (c >= 2 * pairs) to[c * y.channel] = from[c * x.channel];
  if (c >= pairs) return;
  const float u = from[c * x.channel], v = from[(c + pairs) * x.channel];
  to[c * y.channel] = u * cos[s * pairs + c] - v * sin[s * pairs + c];
  to[(c + pairs) * y.channel] = u * sin[s * pairs + c] + v * cos[s * pairs + c];
}

void launch(View x, View y, const float* cos, const float* sin,
            int64_t count, int64_t seq, int64_t heads, int dim, int pairs, cudaStream_t stream) {
  if (count) rope<<<(count + 255) / 256, 256, 0, stream>>>(x, y, cos, sin, count, seq, heads, dim, pairs);
}
"""

BINDING = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/csrc/utils/pybind.h>

struct View { float* data; int64_t batch, seq, head, channel; };
void launch(View, View, const float*, const float*, int64_t, int64_t, int64_t, int, int, cudaStream_t);

View view(at::Tensor x) { return {x.data_ptr<float>(), x.stride(0), x.stride(1), x.stride(2), x.stride(3)}; }

void rotate(at::Tensor x, at::Tensor out, at::Tensor cos, at::Tensor sin) {
  launch(view(x), view(out), cos.data_ptr<float>(), sin.data_ptr<float>(), x.numel(), x.size(1), x.size(2),
         x.size(3), cos.size(1), c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}
"""

if not torch.cuda.is_available():
    raise rope_bench.Unavailable("this example needs a CUDA GPU")

# Built at import, where no case's timeout is running.
extension = load_inline(
    "example_rope",
    BINDING,
    KERNEL,
    functions=["rotate"],
    with_pytorch_error_handling=False,
    no_implicit_headers=True,
)


@rope_bench.kernel(dtypes=["float32"], assumes=["dense-tables"])
def rope(x: torch.Tensor, out: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    extension.rotate(x, out, cos, sin)
