// The kernel for any call: any strides, any source of factors, any chain.
#include <algorithm>

#include "factors.cuh"
#include "stages.cuh"

namespace rope {
namespace {

// A group is the heads that share a norm.
__host__ __device__ int64_t group_count(const Problem& p, int part) {
  return p.norm == Norm::token && part < kV ? p.heads[part] > 0 : p.heads[part];
}

// Every warp finds it for itself.
template <typename T, typename R = Real<T>>
__device__ R inverse_rms(const T* x, const View& in, int64_t heads, int width, R eps) {
  R sum = 0;
  for (int64_t h = 0; h < heads; ++h) {
    for (int i = threadIdx.x % kWarp; i < width; i += kWarp) {
      const R value = R(x[h * in.head + i * in.channel]);
      sum += value * value;
    }
  }
  return rsqrt(lane_sum(sum, kWarp) / (heads * width) + eps);
}

// A block takes one group at a time, and holds the span of one head in shared memory.
template <typename T, typename R = Real<T>>
__global__ void general(const __grid_constant__ Problem p) {
  extern __shared__ double shared[];
  R* span = reinterpret_cast<R*>(shared);
  const int64_t first_k = group_count(p, kQ), first_v = first_k + group_count(p, kK);
  const int64_t groups = first_v + group_count(p, kV);
  for (int64_t row = blockIdx.x; row < p.batch * p.seq * groups; row += gridDim.x) {
    const int64_t token = row / groups, b = token / p.seq, s = token % p.seq, group = row % groups;
    const int part = (group >= first_k) + (group >= first_v);
    const bool stored = p.slots && part != kQ, normed = p.norm != Norm::none && part != kV;
    const int64_t slot = stored ? p.slots[token] : 0;
    if (stored && uint64_t(slot) >= p.capacity) continue;

    const View &in = p.in[part], &out = p.out[part];
    const int64_t first = group - (part == kV ? first_v : part * first_k);
    const int64_t heads = normed && p.norm == Norm::token ? p.heads[part] : 1;
    const int width = part == kV ? p.v_dim : p.head_dim, pairs = part == kV ? 0 : p.pairs;
    const T* x = static_cast<T*>(in.data) + b * in.batch + s * in.seq + first * in.head;
    int64_t y = (stored ? slot / p.page : b) * out.batch + (stored ? slot % p.page : s) * out.seq;
    y += first * out.head;
    const R gain = normed ? inverse_rms(x, in, heads, width, R(p.eps)) : 1;
    if (normed) __syncthreads();  // in place, one warp could write what the other has yet to sum

    const auto store = [&](int i, R value) {
      if (const float* scale = p.scales[part])
        static_cast<Fp8*>(out.data)[y + i * out.channel] =
            Fp8(p.multiplies ? value * *scale : value / *scale);
      else
        static_cast<T*>(out.data)[y + i * out.channel] = T(value);
    };
    for (int64_t h = first; h < first + heads; ++h, x += in.head, y += out.head) {
      for (int i = threadIdx.x; i < width; i += blockDim.x) {
        const auto value = [&] {
          const R factor = any_gain<T>(p, part, (h - first) * width + i);
          return normed ? R(x[i * in.channel]) * gain * factor : R(x[i * in.channel]);
        };
        if (i >= p.start && i < p.start + 2 * pairs)
          span[i - p.start] = value();
        else if (normed || p.scales[part])
          store(i, value());
        else if (!p.in_place[part])
          static_cast<T*>(out.data)[y + i * out.channel] = x[i * in.channel];
      }
      __syncthreads();
      for (int j = threadIdx.x; j < pairs; j += blockDim.x) {
        const Factor<R> f = any_factor<T>(p, b, s, h, j),
                        g = p.second_cos ? any_factor<T>(p, b, s, h, j, true) : f;
        const R u = span[p.read_adjacent ? 2 * j : j], v = span[p.read_adjacent ? 2 * j + 1 : pairs + j];
        const R sign = p.conjugate ? -1 : 1;
        store(p.start + (p.write_adjacent ? 2 * j : j), u * f.c - v * (sign * f.s));
        store(p.start + (p.write_adjacent ? 2 * j + 1 : pairs + j), u * (sign * g.s) + v * g.c);
      }
      __syncthreads();
    }
  }
}

}  // namespace

cudaError_t launch_general(const Problem& p, Dtype dtype, cudaStream_t stream) {
  const int64_t rows = p.batch * p.seq * (group_count(p, kQ) + group_count(p, kK) + group_count(p, kV));
  return for_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    general<T><<<std::min<int64_t>(rows, 1 << 20), 2 * kWarp, 2 * p.pairs * sizeof(Real<T>), stream>>>(p);
    return cudaGetLastError();
  });
}

}  // namespace rope
