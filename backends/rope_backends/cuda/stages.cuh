// The stages of a chain, each on the piece of a head that one thread holds in registers. For each head x of q
// and k, which are [batch, seq, heads, head_dim]:
//
//   y = x / sqrt(mean(x²) + eps) · (weight + offset)    the mean is over the head, or over the token
//   (u, v) → (u·cos − v·sin, u·sin + v·cos)             for each pair of y's span
//   out = y, or fp8(y / scale)                          with slots, k's goes to its slot in the cache
//
// v takes the last step alone.
#pragma once

#include <cuda_fp8.h>

#include "pieces.cuh"

namespace rope {

constexpr int kWarp = 32;
using Fp8 = __nv_fp8_e4m3;  // a conversion to it rounds to nearest, and saturates

// M sums over each run of `lanes` threads, a power of two. Spare shuffles cost less than a loop. As with any
// shuffle, every thread of the warp must call it, or have returned.
template <typename R, int M>
__device__ Vector<R, M> lane_sums(Vector<R, M> values, unsigned lanes) {
#pragma unroll
  for (unsigned distance = 1; distance < kWarp; distance *= 2) {
    if (distance == 8 && lanes <= 8) break;
#pragma unroll
    for (R& value : values.at) {
      const R other = __shfl_xor_sync(~0u, value, distance);
      if (distance < lanes) value += other;
    }
  }
  return values;
}

template <typename R>
__device__ R lane_sum(R value, unsigned lanes) {
  return lane_sums<R, 1>({value}, lanes).at[0];
}

// rsqrtf, without its steps for subnormal numbers.
__device__ inline float inverse_root(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Over the `lanes` threads of a row, which lie in one warp. The same holds for it.
template <int M>
__device__ Vector<float, M> row_sums(Vector<float, M> values, unsigned lane, unsigned lanes) {
  if ((lanes & (lanes - 1)) == 0) return lane_sums(values, lanes);
#pragma unroll
  for (float& value : values.at) {
#pragma unroll
    for (unsigned distance = 1; distance < kWarp; distance *= 2) {
      const float other = __shfl_down_sync(~0u, value, distance);
      if (distance < lanes - lane) value += other;
    }
    value = __shfl_sync(~0u, value, threadIdx.x - lane);
  }
  return values;
}

// M sums over each run of so many warps. Every thread of the block must call it. Successive calls take
// turns 0 and 1, so that a quick warp does not overwrite what a slow one has yet to read.
template <int M>
__device__ Vector<float, M> warps_sums(Vector<float, M> values, const Divisor& warps, unsigned turn = 0) {
  __shared__ Vector<float, M> by_warp[2][kWarp];
  const unsigned warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  values = lane_sums(values, kWarp);
  if (lane == 0) by_warp[turn][warp] = values;
  __syncthreads();
  const unsigned first = warps.quotient(warp) * warps.value;
  return lane_sums(lane < warps.value ? by_warp[turn][first + lane] : Vector<float, M>{}, kWarp);
}

template <typename T, int N>
__device__ Vector<float, 2 * N> unpacked(const Piece<T, N>& piece) {
  const auto elements = bit_cast<Vector<T, 2 * N>>(piece);
  Vector<float, 2 * N> x;
#pragma unroll
  for (int i = 0; i < 2 * N; ++i) x.at[i] = widened(elements, i);
  return x;
}

template <int N>
__device__ float sum_of_squares(const Vector<float, N>& x) {
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i % 2] += x.at[i] * x.at[i];
  return sums[0] + sums[1];
}

// The weights of one piece, as they were loaded. They are `wide` if they are float32 and T is narrower.
template <typename T, int N>
struct Weights {
  Piece<T, N> words[2];

  // `head` counts the vectors that lie before this head's weights.
  __device__ void load(const void* data, unsigned head, uint2 vectors, bool wide) {
    constexpr unsigned bytes = N * sizeof(T);
    if (sizeof(T) == 2 && wide) {
      Place(data, 2 * (head + vectors.x), {0, 1}, bytes).load(words[0]);
      Place(data, 2 * (head + vectors.y), {0, 1}, bytes).load(words[1]);
    } else {
      Place(data, head, vectors, bytes).load(words[0]);
    }
  }

  __device__ Vector<float, 2 * N> plus(float offset, bool wide) const {
    Vector<float, 2 * N> gains =
        sizeof(T) == 2 && wide ? bit_cast<Vector<float, 2 * N>>(words) : unpacked<T, N>(words[0]);
#pragma unroll
    for (float& gain : gains.at) gain += offset;
    return gains;
  }
};

// One weight plus the offset, for the kernels that take any layout.
template <typename T, typename R = Real<T>>
__device__ R any_gain(const Problem& p, int part, int64_t i) {
  const void* weights = p.weights[part];
  if (!weights) return 1;
  const R weight =
      p.float32_weights ? R(static_cast<const float*>(weights)[i]) : R(static_cast<const T*>(weights)[i]);
  return weight + R(p.norm_offset);
}

template <int N>
__device__ void normalise(Vector<float, N>& x, float inverse_rms, const Vector<float, N>& gains) {
#pragma unroll
  for (int i = 0; i < N; ++i) x.at[i] = x.at[i] * gains.at[i] * inverse_rms;
}

// A piece holds N pairs: side by side, or the first channel of each in one vector and the second in the
// other.
template <bool kAdjacent, int N>
__device__ void turn(Vector<float, 2 * N>& x, const Factor<float> (&f)[N]) {
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const int first = kAdjacent ? 2 * j : j, second = kAdjacent ? 2 * j + 1 : N + j;
    const float u = x.at[first], v = x.at[second], sine = f[j].s;
    x.at[first] = u * f[j].c - v * sine;
    x.at[second] = u * sine + v * f[j].c;
  }
}

template <typename T, int N>
__device__ Piece<T, N> rounded(const Vector<float, 2 * N>& x) {
  Vector<T, 2 * N> elements;
#pragma unroll
  for (int i = 0; i < 2 * N; ++i) elements.at[i] = T(x.at[i]);
  return bit_cast<Piece<T, N>>(elements);
}

__device__ inline float fp8_gain(float scale, bool multiplies) {
  return multiplies ? scale : __fdividef(1, scale);
}

template <int N>
__device__ Piece<Fp8, N> quantised(const Vector<float, 2 * N>& x, float gain) {
  Vector<__nv_fp8x2_e4m3, N> elements;
#pragma unroll
  for (int i = 0; i < N; ++i)
    elements.at[i] = __nv_fp8x2_e4m3(float2{x.at[2 * i] * gain, x.at[2 * i + 1] * gain});
  return bit_cast<Piece<Fp8, N>>(elements);
}

}  // namespace rope
