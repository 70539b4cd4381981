// A CUDA kernel with no Python: rope-bench verify -b examples/cuda_kernel.cu:my_rope
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <dlpack/dlpack.h>

// The parameters in order. With no options it gets float32, float16 and bfloat16.
extern "C" const char my_rope_signature[] = "x, out, cos, sin, stream";

// A DLTensor's strides are in host memory, so the kernel gets a copy. They count elements.
template <typename T>
struct View {
  T* data;
  int64_t strides[4] = {};
  View(const DLTensor* t) : data(static_cast<T*>(t->data)) {
    for (int axis = 0; axis < t->ndim; axis++) strides[axis] = t->strides[axis];
  }
  __host__ __device__ T& operator()(int64_t i, int64_t j, int64_t k = 0, int64_t l = 0) const {
    return data[i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3]];
  }
};

// A head has `width` threads: one for each pair, then one for each channel that is only copied.
template <typename T>
__global__ void rope(View<T> x, View<T> out, View<T> cos, View<T> sin, int64_t count, int64_t seq,
                     int64_t heads, int64_t width, int64_t pairs) {
  const int64_t thread = blockIdx.x * int64_t(blockDim.x) + threadIdx.x, row = thread / width;
  if (thread >= count) return;
  const int64_t i = thread % width, h = row % heads, s = row / heads % seq, b = row / heads / seq;
  if (i >= pairs) {
    out(b, s, h, i + pairs) = x(b, s, h, i + pairs);
    return;
  }
  const float u = x(b, s, h, i), v = x(b, s, h, i + pairs), cosine = cos(s, i), sine = sin(s, i);
  out(b, s, h, i) = T(u * cosine - v * sine);
  out(b, s, h, i + pairs) = T(u * sine + v * cosine);
}

// x and out: [batch, seq, heads, head_dim], perhaps the same memory. cos and sin: [rows, pairs].
extern "C" int my_rope(const DLTensor* x, const DLTensor* out, const DLTensor* cos, const DLTensor* sin,
                       cudaStream_t stream) {
  const int64_t seq = x->shape[1], heads = x->shape[2], pairs = cos->shape[1], width = x->shape[3] - pairs;
  const int64_t count = x->shape[0] * seq * heads * width;
  if (count == 0) return 0;
  const auto launch = [&](auto element) {
    using T = decltype(element);
    rope<T><<<(count + 255) / 256, 256, 0, stream>>>(x, out, cos, sin, count, seq, heads, width, pairs);
    return cudaGetLastError();
  };
  if (x->dtype.code == kDLBfloat) return launch(__nv_bfloat16());
  return x->dtype.bits == 16 ? launch(__half()) : launch(float());
}
