// RoPE on q and k in one launch. A pair (u, v) becomes (u*c - v*s, u*s + v*c). Every offset is 64 bits wide.
#include <algorithm>
#include <climits>

#include "factors.cuh"

namespace rope {
namespace {

constexpr unsigned kThreads = 128;
constexpr int64_t kSmallProblem = 1 << 15;  // pairs; below this, latency is all, and short threads have less
constexpr int kMaxGrid = 65535;

// A thread takes two heads where that shares the arithmetic of angles, or makes up for the idle lanes of an
// uncommon width. Otherwise a second head is not worth its registers.
template <int N, int kPairs, typename Table>
constexpr int kHeadsEach = N > 2 && (std::is_void_v<Table> || kPairs == 0) ? 2 : 1;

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

// With 32-bit indices and strides each product is one instruction, and still 64 bits wide.
template <typename T>
__device__ T* head_of(const View& x, unsigned b, unsigned s, unsigned h) {
  return static_cast<T*>(x.data) +
         (uint64_t(b) * unsigned(x.batch) + uint64_t(s) * unsigned(x.seq) + uint64_t(h) * unsigned(x.head));
}

// What the host works out for a fast launch. Every instruction ahead of the first load shows in decoding.
struct Launch {
  unsigned lanes, tokens, seq, heads[2], q_groups;
  unsigned seq_inverse, seq_shift;  // token / seq is token * seq_inverse >> seq_shift
};

// Unit channel stride, aligned to N elements, one set of factors a token. The grid is (groups of heads, first
// of q and then of k; groups of tokens), a block is (lanes of N pairs, heads, tokens), and threads share
// nothing. kPairs is 0 for a run-time width. Table is the type of aligned tables, or void for any other
// source. The data is touched once, so its accesses stream (ldcs, stcs) and leave the cache to the factors.
template <typename T, int N, int kPairs, typename Table, bool kReadAdjacent, bool kWriteAdjacent,
          typename R = Real<T>>
__global__ void __launch_bounds__(kThreads)
    fast(const __grid_constant__ Problem p, const __grid_constant__ Launch l) {
  using Raw = Words<N * sizeof(T)>;
  using Data = Vector<T, N>;
  constexpr int kHeads = kHeadsEach<N, kPairs, Table>;
  // A thread takes vectors `lane` and `lanes + lane`, which coalesces. Only where the pairing changes does
  // the adjacent side take two neighbours instead.
  constexpr bool both = kReadAdjacent && kWriteAdjacent, near_in = kReadAdjacent && !both,
                 near_out = kWriteAdjacent && !both;
  const unsigned lanes = kPairs ? kPairs / N : l.lanes, lane = threadIdx.x, in_k = blockIdx.x >= l.q_groups;
  const unsigned first_head = (blockIdx.x - in_k * l.q_groups) * kHeads * blockDim.y + threadIdx.y;
  const unsigned token = (blockIdx.z * gridDim.y + blockIdx.y) * blockDim.z + threadIdx.z;
  const unsigned b = uint64_t(token) * l.seq_inverse >> l.seq_shift, s = token - b * l.seq;
  const unsigned heads = token < l.tokens && lane < lanes ? l.heads[in_k] : 0;
  const unsigned first_pair[2] = {both ? lane * (N / 2) : lane * N,
                                  both ? (lanes + lane) * (N / 2) : lane * N + N / 2};
  const T* x_first = head_of<T>(p.in[in_k], b, s, first_head) + p.start + (near_in ? 2 * lane : lane) * N;
  const int64_t* position_at = position_address(p, b, s);
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();  // the launch may overlap the previous kernel; no access may
#endif
  // The position goes first, as the factors wait for it; they are found while the data is in flight.
  const int64_t position = p.positions.data && first_head < heads ? __ldca(position_at) : s;
  Raw raw[kHeads][2];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const Raw* from = reinterpret_cast<const Raw*>(x_first + i * blockDim.y * p.in[in_k].head);
    if (first_head + i * blockDim.y < heads)
      raw[i][0] = __ldcs(from), raw[i][1] = __ldcs(from + (near_in ? 1 : lanes));
  }
  Factor<R> f[N];
  if (first_head < heads) lane_factors<T, N, both ? N / 2 : N, Table>(p, b, s, position, first_pair, f);
  if (near_in || near_out) __syncthreads();  // in place, a pair is written where another is read
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const unsigned h = first_head + i * blockDim.y;
    if (h >= heads) return;
    const Data x[2] = {bit_cast<Data>(raw[i][0]), bit_cast<Data>(raw[i][1])};
    Data y[2];
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const int half = 2 * j / N, n = 2 * j % N;
      const R u = R(kReadAdjacent ? x[half].at[n] : x[0].at[j]),
              v = R(kReadAdjacent ? x[half].at[n + 1] : x[1].at[j]);
      const R sine = p.conjugate ? -f[j].s : f[j].s;
      (kWriteAdjacent ? y[half].at[n] : y[0].at[j]) = T(u * f[j].c - v * sine);
      (kWriteAdjacent ? y[half].at[n + 1] : y[1].at[j]) = T(u * sine + v * f[j].c);
    }
    T* head = head_of<T>(p.out[in_k], b, s, h);
    Raw* to = reinterpret_cast<Raw*>(head + p.start) + (near_out ? 2 * lane : lane);
    __stcs(to, bit_cast<Raw>(y[0])), __stcs(to + (near_out ? 1 : lanes), bit_cast<Raw>(y[1]));
#pragma unroll 1
    for (unsigned c = lane * N; !p.in_place && c < p.head_dim - 2 * p.pairs; c += lanes * N) {
      const unsigned outside = c < p.start ? c : c + 2 * p.pairs;
      __stcs(reinterpret_cast<Raw*>(head + outside),
             __ldcs(reinterpret_cast<Raw*>(head_of<T>(p.in[in_k], b, s, h) + outside)));
    }
  }
}

constexpr unsigned ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr unsigned log2_ceil(int64_t n) { return n > 1 ? 64 - __builtin_clzll(n - 1) : 0; }

bool is_aligned(const void* data, int bytes) { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }

template <typename T>
bool fits_fast(const Problem& p, int n) {
  int64_t counts = p.pairs | p.start | (p.in_place ? 0 : p.head_dim);
  for (const View* x : {&p.in[0], &p.in[1], &p.out[0], &p.out[1]}) {
    if (x->data && (x->channel != 1 || !is_aligned(x->data, n * sizeof(T)))) return false;
    counts |= x->batch | x->seq | x->head;
  }
  const bool fits_32_bits = (counts | p.batch * p.seq | p.heads[0] | p.heads[1]) <= INT_MAX;
  const bool aligned_rows = is_aligned(p.frequencies, 16) && is_aligned(p.pair_axis, 16);
  return counts % n == 0 && aligned_rows && fits_32_bits && p.pairs <= kThreads * n && !p.second_cos &&
         !p.cos.head;
}

template <typename T, int N, int kPairs, typename Table>
cudaError_t launch_fast(const Problem& p, cudaStream_t stream) {
  auto* kernel =
      p.read_adjacent ? fast<T, N, kPairs, Table, true, true> : fast<T, N, kPairs, Table, false, false>;
  if (kPairs == 0 && p.read_adjacent != p.write_adjacent)  // two pairings always get a run-time width
    kernel = p.read_adjacent ? fast<T, N, 0, Table, true, false> : fast<T, N, 0, Table, false, true>;
  constexpr int heads_each = kHeadsEach<N, kPairs, Table>;
  // A block's sides are powers of two: idle lanes cost less than a head that straddles two warps. Rows that
  // q or k would leave idle go to further tokens instead.
  const unsigned width = 1 << log2_ceil(p.pairs / N);
  const unsigned fewest = ceil_div(p.heads[1] ? std::min(p.heads[0], p.heads[1]) : p.heads[0], heads_each);
  unsigned rows = 1;
  while (2 * rows * width <= kThreads && (2 * rows <= fewest || rows * width < 32)) rows *= 2;
  const unsigned tokens = std::min<int64_t>(kThreads / (width * rows), p.batch * p.seq);
  const unsigned q_groups = ceil_div(p.heads[0], rows * heads_each),
                 token_groups = ceil_div(p.batch * p.seq, tokens);
  const unsigned layers = ceil_div(token_groups, kMaxGrid), shift = 31 + log2_ceil(p.seq);
  const Launch launch{unsigned(p.pairs / N),
                      unsigned(p.batch * p.seq),
                      unsigned(p.seq),
                      {unsigned(p.heads[0]), unsigned(p.heads[1])},
                      q_groups,
                      ceil_div(int64_t(1) << shift, p.seq),
                      shift};
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const dim3 grid(q_groups + ceil_div(p.heads[1], rows * heads_each), ceil_div(token_groups, layers), layers);
  const cudaLaunchConfig_t config{grid,   dim3(width, rows, tokens),  0, stream,
                                  &early, p.overlaps_launch ? 1u : 0u};
  return cudaLaunchKernelEx(&config, kernel, p, launch);
}

template <typename T, int N, int kPairs>
cudaError_t for_source(const Problem& p, cudaStream_t stream) {
  const int bytes = std::min<int>(16, N * (p.float32_tables ? 4 : sizeof(T)));
  const bool aligned_tables = p.cos.data && !p.pair_axis && p.cos.channel == 1 &&
                              (p.cos.batch | p.cos.seq) % N == 0 && is_aligned(p.cos.data, bytes) &&
                              is_aligned(p.sin, bytes);
  if (!aligned_tables) return launch_fast<T, N, 0, void>(p, stream);
  return p.float32_tables ? launch_fast<T, N, kPairs, float>(p, stream)
                          : launch_fast<T, N, kPairs, T>(p, stream);
}

template <typename T>
cudaError_t launch(const Problem& p, cudaStream_t stream) {
  constexpr int wide = 16 / sizeof(T);
  const int64_t heads = p.batch * p.seq * (p.heads[0] + p.heads[1]);
  const bool narrow_fits = fits_fast<T>(p, 2);
  if (fits_fast<T>(p, wide) && !(narrow_fits && heads * p.pairs < kSmallProblem)) {
    if constexpr (sizeof(T) == 2) {
      if (p.read_adjacent != p.write_adjacent) return for_source<T, wide, 0>(p, stream);
      if (p.pairs == 32) return for_source<T, wide, 32>(p, stream);
      if (p.pairs == 64) return for_source<T, wide, 64>(p, stream);
      if (p.pairs == 128) return for_source<T, wide, 128>(p, stream);
    }
    return for_source<T, wide, 0>(p, stream);
  }
  if (narrow_fits) return for_source<T, 2, 0>(p, stream);
  general<T><<<std::min<int64_t>(heads, 1 << 20), 64, 2 * p.pairs * sizeof(Real<T>), stream>>>(p);
  return cudaGetLastError();
}

}  // namespace

cudaError_t rotate(const Problem& p, Dtype dtype, cudaStream_t stream) {
  if (p.batch * p.seq * (p.heads[0] + p.heads[1]) == 0) return cudaSuccess;
  return for_dtype(dtype, [&](auto type) { return launch<decltype(type)>(p, stream); });
}

}  // namespace rope
