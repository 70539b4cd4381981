// flash-attention's old entry point: pairing, span and positions are whatever views the caller passes.
#include <algorithm>

#include "dtypes.cuh"

namespace rope {
namespace {

constexpr int kThreads = 256;

template <typename T, typename R = Real<T>>
__global__ void elementwise(const __grid_constant__ Elementwise p) {
  for (int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x; i < p.count;
       i += int64_t(gridDim.x) * kThreads) {
    T* at[6];
    for (int t = 0; t < 6; ++t) at[t] = static_cast<T*>(p.data[t]);
    int64_t rest = i;
    for (int d = p.dims - 1; d >= 0; --d) {
      const int64_t index = rest % p.sizes[d];
      rest /= p.sizes[d];
      for (int t = 0; t < 6; ++t) at[t] += index * p.strides[t][d];
    }
    const R u = R(*at[0]), v = R(*at[1]), c = R(*at[2]), s = p.conjugate ? -R(*at[3]) : R(*at[3]);
    *at[4] = T(u * c - v * s), *at[5] = T(u * s + v * c);
  }
}

}  // namespace

cudaError_t rotate_elementwise(const Elementwise& p, Dtype dtype, cudaStream_t stream) {
  if (p.count == 0) return cudaSuccess;
  const unsigned blocks = std::min<int64_t>((p.count + kThreads - 1) / kThreads, 1 << 20);
  return for_dtype(dtype, [&](auto type) {
    elementwise<decltype(type)><<<blocks, kThreads, 0, stream>>>(p);
    return cudaGetLastError();
  });
}

}  // namespace rope
