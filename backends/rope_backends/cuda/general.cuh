// The kernel for any call.
#pragma once

#include "factors.cuh"

namespace rope {

// Any strides and any source of factors. A block takes one head at a time, and holds its span in shared
// memory.
template <typename T, typename R = Real<T>>
__global__ void general(const __grid_constant__ Problem p) {
  extern __shared__ double shared[];
  R* span = reinterpret_cast<R*>(shared);
  const int64_t all_heads = p.heads[0] + p.heads[1];
  for (int64_t row = blockIdx.x; row < p.batch * p.seq * all_heads; row += gridDim.x) {
    const bool in_k = row % all_heads >= p.heads[0];
    const int64_t h = row % all_heads - in_k * p.heads[0], s = row / all_heads % p.seq,
                  b = row / all_heads / p.seq;
    const View &in = p.in[in_k], &out = p.out[in_k];
    const T* x = static_cast<T*>(in.data) + b * in.batch + s * in.seq + h * in.head;
    T* y = static_cast<T*>(out.data) + b * out.batch + s * out.seq + h * out.head;
    for (int i = threadIdx.x; i < p.head_dim; i += blockDim.x) {
      if (i >= p.start && i < p.start + 2 * p.pairs)
        span[i - p.start] = R(x[i * in.channel]);
      else if (!p.in_place)
        y[i * out.channel] = x[i * in.channel];
    }
    __syncthreads();
    for (int j = threadIdx.x; j < p.pairs; j += blockDim.x) {
      const Factor<R> f = any_factor<T>(p, b, s, h, j),
                      g = p.second_cos ? any_factor<T>(p, b, s, h, j, true) : f;
      const R u = span[p.read_adjacent ? 2 * j : j], v = span[p.read_adjacent ? 2 * j + 1 : p.pairs + j];
      const R sign = p.conjugate ? -1 : 1;
      y[(p.start + (p.write_adjacent ? 2 * j : j)) * out.channel] = T(u * f.c - v * (sign * f.s));
      y[(p.start + (p.write_adjacent ? 2 * j + 1 : p.pairs + j)) * out.channel] =
          T(u * (sign * g.s) + v * g.c);
    }
    __syncthreads();
  }
}

}  // namespace rope
