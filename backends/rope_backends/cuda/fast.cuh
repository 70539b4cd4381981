// The kernel for aligned tensors. A pair (u, v) becomes (u*c - v*s, u*s + v*c). Every offset is 64 bits wide.
#pragma once

#include "factors.cuh"

namespace rope {

constexpr unsigned kThreads = 128;

// Data travels as plain words: held as 16-bit elements, each load would be waited for as soon as it was
// issued.
template <int kBytes>
using Words = std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, unsigned>>;

template <typename To, typename From>
__device__ To bit_cast(const From& from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

constexpr unsigned ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr unsigned log2_ceil(int64_t n) { return n > 1 ? 64 - __builtin_clzll(n - 1) : 0; }

// Division by multiplying, exact below 2^31.
struct Divisor {
  unsigned value, inverse, shift;

  explicit Divisor(unsigned n) : value(n), shift(31 + log2_ceil(n)) { inverse = ceil_div(1LL << shift, n); }
  __device__ unsigned quotient(unsigned n) const { return uint64_t(n) * inverse >> shift; }
};

// A tensor from its span's first channel. With 32-bit strides each product is one 64-bit instruction.
template <typename T>
struct Span {
  T* data;
  unsigned batch, seq, head;

  Span(const View& x, int start)
      : data(static_cast<T*>(x.data) + start), batch(x.batch), seq(x.seq), head(x.head) {}
  __device__ T* at(unsigned b, unsigned s, unsigned h) const {
    return data + (uint64_t(b) * batch + uint64_t(s) * seq + uint64_t(h) * head);
  }
};

// q or k, as rows. A row is the one or two heads of a token that go through the same threads.
template <typename T>
struct Part {
  Span<T> in, out;
  Divisor rows_a_token;
  unsigned heads, rows, first_block;
};

template <typename T>
struct Launch {
  Part<T> parts[2];
  Divisor seq;
  bool streams;  // whether results are the first to leave the cache
};

// Unit channel stride, aligned to N elements, one set of factors a token. A block is (lanes of N pairs,
// rows), and its threads share nothing. Blocks go through all of q and then all of k, as memory does. Table
// is the type of aligned tables, or void for any other source.
template <typename T, int N, typename Table, int kHeads, bool kReadAdjacent, bool kWriteAdjacent,
          typename R = Real<T>>
__global__ void __launch_bounds__(kThreads)
    fast(const __grid_constant__ Rotation p, const __grid_constant__ Launch<T> l) {
  using Raw = Words<N * sizeof(T)>;
  using Data = Vector<T, N>;
  // A thread takes vectors `lane` and `lanes + lane`, which coalesces. Only where the pairing changes does
  // the adjacent side take two neighbours instead.
  constexpr bool both = kReadAdjacent && kWriteAdjacent, near_in = kReadAdjacent && !both,
                 near_out = kWriteAdjacent && !both;
  const Part<T>& part = l.parts[blockIdx.x >= l.parts[1].first_block];
  const unsigned lanes = unsigned(p.pairs) / N, lane = threadIdx.x, step = part.rows_a_token.value;
  const unsigned row = (blockIdx.x - part.first_block) * blockDim.y + threadIdx.y;
  const unsigned token = part.rows_a_token.quotient(row), h = row - token * step;
  const unsigned b = l.seq.quotient(token), s = token - b * l.seq.value;
  const bool live = row < part.rows && lane < lanes;
  const unsigned first_pair[2] = {both ? lane * (N / 2) : lane * N,
                                  both ? (lanes + lane) * (N / 2) : lane * N + N / 2};
  const T* x = part.in.at(b, s, h);
  T* y = part.out.at(b, s, h);
  const int64_t* position_at = position_address(p, b, s);
  if (!live && !near_in && !near_out) return;

#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();  // the launch may overlap the previous kernel; no access may
#endif
  Raw raw[kHeads][2];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const Raw* from =
        reinterpret_cast<const Raw*>(x + uint64_t(i * step) * part.in.head) + (near_in ? 2 * lane : lane);
    if (live && (i == 0 || h + step < part.heads)) raw[i][0] = from[0], raw[i][1] = from[near_in ? 1 : lanes];
  }
  // The factors are found while the data is in flight; without this the compiler would find them first.
  __syncwarp();
  const int64_t position = p.positions.data && live ? __ldca(position_at) : s;
  Factor<R> f[N];
  if (live) lane_factors<T, N, both ? N / 2 : N, Table>(p, b, s, position, first_pair, f);
  if (near_in || near_out) __syncthreads();  // in place, a pair is written where another is read

#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    if (!live || (i > 0 && h + step >= part.heads)) return;
    const Data in[2] = {bit_cast<Data>(raw[i][0]), bit_cast<Data>(raw[i][1])};
    Data out[2];
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const int half = 2 * j / N, n = 2 * j % N;
      const R u = R(kReadAdjacent ? in[half].at[n] : in[0].at[j]),
              v = R(kReadAdjacent ? in[half].at[n + 1] : in[1].at[j]);
      (kWriteAdjacent ? out[half].at[n] : out[0].at[j]) = T(u * f[j].c - v * f[j].s);
      (kWriteAdjacent ? out[half].at[n + 1] : out[1].at[j]) = T(u * f[j].s + v * f[j].c);
    }
    Raw* to = reinterpret_cast<Raw*>(y) + (near_out ? 2 * lane : lane);
    const Raw low = bit_cast<Raw>(out[0]), high = bit_cast<Raw>(out[1]);
    if (kHeads == 1 && l.streams)
      __stcs(to, low), __stcs(to + (near_out ? 1 : lanes), high);
    else
      to[0] = low, to[near_out ? 1 : lanes] = high;
#pragma unroll 1
    for (unsigned c = lane * N; !p.in_place && c < p.head_dim - 2 * p.pairs; c += lanes * N) {
      const int outside = (c < p.start ? c : c + 2 * p.pairs) - p.start;
      *reinterpret_cast<Raw*>(y + outside) = *reinterpret_cast<const Raw*>(x + outside);
    }
    x += uint64_t(step) * part.in.head, y += uint64_t(step) * part.out.head;
  }
}

}  // namespace rope
