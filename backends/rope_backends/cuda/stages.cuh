// The stages of a chain, each on the part of a head that one thread holds in registers.
#pragma once

#include <cuda_fp8.h>

#include "factors.cuh"

namespace rope {

constexpr int kWarp = 32;
using Fp8 = __nv_fp8_e4m3;  // a conversion to it rounds to nearest, and saturates

// Over each run of `lanes` threads, a power of two. The whole warp must call it. Five shuffles cost less than
// a loop.
template <typename R>
__device__ R lane_sum(R value, unsigned lanes) {
#pragma unroll
  for (unsigned distance = 1; distance < kWarp; distance *= 2) {
    const R other = __shfl_xor_sync(~0u, value, distance);
    if (distance < lanes) value += other;
  }
  return value;
}

// rsqrtf, without its steps for subnormal numbers.
__device__ inline float inverse_root(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename T, int N, typename Raw>
__device__ void unpack(const Raw& raw, float (&x)[N]) {
  const auto elements = bit_cast<Vector<T, N>>(raw);
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = widened(elements, i);
}

template <int N>
__device__ float sum_of_squares(const float (&x)[N]) {
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i % 2] += x[i] * x[i];
  return sums[0] + sums[1];
}

template <int N>
__device__ void normalise(float (&x)[N], float inverse_rms, const float (&weights)[N], float offset) {
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = x[i] * (weights[i] + offset) * inverse_rms;
}

template <bool kAdjacent, int N>
__device__ void turn(float (&x)[2 * N], const Factor<float> (&f)[N], float sign) {
#pragma unroll
  for (int j = 0; j < N; ++j) {
    float &u = x[kAdjacent ? 2 * j : j], &v = x[kAdjacent ? 2 * j + 1 : N + j];
    const float sine = f[j].s * sign, first = u * f[j].c - v * sine;
    v = u * sine + v * f[j].c, u = first;
  }
}

template <typename T, int N>
__device__ Vector<T, N> rounded(const float (&x)[N]) {
  Vector<T, N> elements;
#pragma unroll
  for (int i = 0; i < N; ++i) elements.at[i] = T(x[i]);
  return elements;
}

template <int N>
__device__ Vector<__nv_fp8x2_e4m3, N / 2> quantised(const float (&x)[N], float gain) {
  Vector<__nv_fp8x2_e4m3, N / 2> elements;
#pragma unroll
  for (int i = 0; i < N / 2; ++i)
    elements.at[i] = __nv_fp8x2_e4m3(float2{x[2 * i] * gain, x[2 * i + 1] * gain});
  return elements;
}

}  // namespace rope
