// RoPE on q and k in one launch. A pair (u, v) becomes (u*c - v*s, u*s + v*c).
// Heads are numbered through q and on into k. Every offset is 64 bits wide.
#include <algorithm>
#include <climits>

#include "dtypes.cuh"

namespace rope {
namespace {

constexpr int kHeadsPerThread = 2;
constexpr int kMaxThreads = 512;
constexpr int kMinThreads = 128;
constexpr bool kEarlyLaunch = true;

template <typename T>
__device__ T* head_of(const View& q, const View& k, int64_t heads, int64_t b, int64_t s, int64_t h) {
  return h < heads ? static_cast<T*>(q.data) + b * q.batch + s * q.seq + h * q.head
                   : static_cast<T*>(k.data) + b * k.batch + s * k.seq + (h - heads) * k.head;
}

template <typename R>
struct Factor {
  R c, s;
};

// One pair's factor. A position outside the table, or an axis that does not exist, gives NaN and reads nothing.
template <typename T, typename R = Real<T>>
__device__ Factor<R> factor(const Problem& p, int64_t b, int64_t s, int64_t h, int pair, bool second = false) {
  int64_t position = s;
  if (p.positions.data) {
    const int64_t axis = p.pair_axis ? p.pair_axis[pair] : 0;
    if (axis < 0 || axis >= p.axes) return {R(NAN), R(NAN)};
    const View& at = p.positions;
    position = static_cast<const int64_t*>(at.data)[b * at.batch + s * at.seq + axis * at.head];
  }
  R c, sine;
  if (p.frequencies) {
    if constexpr (std::is_same_v<T, double>) {
      sincos(position * __longlong_as_double(p.frequencies[p.pairs + pair]), &sine, &c);
    } else {
      // The product wraps at a whole turn, so its top 32 bits are the exact phase at any position.
      const int phase = uint64_t(position) * uint64_t(p.frequencies[pair]) >> 32;
      sincospif(phase * 0x1p-31f, &sine, &c);
    }
    c *= R(p.magnitude), sine *= R(p.magnitude);
  } else {
    if (position < 0 || position >= p.table_rows) return {R(NAN), R(NAN)};
    const int64_t i = b * p.cos.batch + position * p.cos.seq + h * p.cos.head + pair * p.cos.channel;
    const auto load = [&](const void* table) {
      return p.float32_tables ? R(static_cast<const float*>(table)[i]) : R(static_cast<const T*>(table)[i]);
    };
    c = load(second ? p.second_cos : p.cos.data), sine = load(second ? p.second_sin : p.sin);
  }
  return {c, p.conjugate ? -sine : sine};
}

extern __shared__ __align__(16) unsigned char shared_bytes[];

// Any strides and any source of factors. A block takes one head at a time, and holds its span in shared memory.
template <typename T, typename R = Real<T>>
__global__ void general(const Problem p) {
  R* span = reinterpret_cast<R*>(shared_bytes);
  const int64_t all_heads = p.heads + p.k_heads;
  for (int64_t row = blockIdx.x; row < p.batch * p.seq * all_heads; row += gridDim.x) {
    const int64_t h = row % all_heads, s = row / all_heads % p.seq, b = row / all_heads / p.seq;
    const bool in_q = h < p.heads;
    const T* x = head_of<T>(p.q, p.k, p.heads, b, s, h);
    T* y = head_of<T>(p.q_out, p.k_out, p.heads, b, s, h);
    const int64_t x_step = in_q ? p.q.channel : p.k.channel, y_step = in_q ? p.q_out.channel : p.k_out.channel;
    for (int i = threadIdx.x; i < p.head_dim; i += blockDim.x) {
      if (i >= p.start && i < p.start + 2 * p.pairs) span[i - p.start] = R(x[i * x_step]);
      else if (!p.in_place) y[i * y_step] = x[i * x_step];
    }
    __syncthreads();
    for (int j = threadIdx.x; j < p.pairs; j += blockDim.x) {
      const int64_t table_head = in_q ? h : h - p.heads;
      const Factor<R> f = factor<T>(p, b, s, table_head, j);
      const Factor<R> g = p.second_cos ? factor<T>(p, b, s, table_head, j, true) : f;
      const R u = span[p.read_adjacent ? 2 * j : j], v = span[p.read_adjacent ? 2 * j + 1 : p.pairs + j];
      y[(p.start + (p.write_adjacent ? 2 * j : j)) * y_step] = T(u * f.c - v * f.s);
      y[(p.start + (p.write_adjacent ? 2 * j + 1 : p.pairs + j)) * y_step] = T(u * g.s + v * g.c);
    }
    __syncthreads();
  }
}

template <typename T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  T at[N];
};

// Unit channel stride, aligned to N elements, one set of factors a token. kPairs is 0 for a run-time width.
// A block is (lanes of N pairs, heads, tokens). Its loads go out first; while they are in flight it puts its
// tokens' factors in shared memory, once for all heads. The same barrier makes any in-place pairing safe.
template <typename T, int N, int kPairs, bool kReadAdjacent, bool kWriteAdjacent, typename R = Real<T>>
__global__ void __launch_bounds__(kMaxThreads) fast(const Problem p) {
  using Data = Vector<T, N>;
  using Half = Vector<R, N / 2>;
  const int pairs = kPairs ? kPairs : p.pairs, lanes = pairs / N, lane = threadIdx.x, start = p.start / N;
  const unsigned token = blockIdx.x * blockDim.z + threadIdx.z, b = token / unsigned(p.seq), s = token - b * unsigned(p.seq);
  const int all_heads = b < p.batch ? p.heads + p.k_heads : 0;
  const int first_head = blockIdx.y * kHeadsPerThread * blockDim.y + threadIdx.y;
  // A thread takes vectors `lane` and `lanes + lane`, which coalesces. Only where the pairing changes does the
  // adjacent side take two neighbours instead.
  constexpr bool both = kReadAdjacent && kWriteAdjacent;
  const int in_step = kReadAdjacent && !both ? 1 : lanes, in = start + (kReadAdjacent && !both ? 2 * lane : lane);
  const int out_step = kWriteAdjacent && !both ? 1 : lanes, out = start + (kWriteAdjacent && !both ? 2 * lane : lane);
#if __CUDA_ARCH__ >= 900
  if (kEarlyLaunch) cudaGridDependencySynchronize();  // the launch may overlap the previous kernel; no access may
#endif
  Data x[kHeadsPerThread][2];
#pragma unroll
  for (int i = 0; i < kHeadsPerThread; ++i) {
    if (const int h = first_head + i * blockDim.y; h < all_heads) {
      const Data* from = reinterpret_cast<const Data*>(head_of<T>(p.q, p.k, p.heads, b, s, h));
      x[i][0] = from[in], x[i][1] = from[in + in_step];
    }
  }
  R* cosines = reinterpret_cast<R*>(shared_bytes) + 2 * pairs * threadIdx.z;
  R* sines = cosines + pairs;
  for (int j = threadIdx.y * lanes + lane; j < pairs && all_heads; j += lanes * blockDim.y) {
    const Factor<R> f = factor<T>(p, b, s, 0, j);
    cosines[j] = f.c, sines[j] = f.s;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kHeadsPerThread; ++i) {
    const int h = first_head + i * blockDim.y;
    if (h >= all_heads) break;
    Data y[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int at = both ? half * lanes + lane : 2 * lane + half;
      const Half c = reinterpret_cast<const Half*>(cosines)[at], sine = reinterpret_cast<const Half*>(sines)[at];
#pragma unroll
      for (int n = 0; n < N / 2; ++n) {
        const int j = half * N / 2 + n;
        const R u = kReadAdjacent ? R(x[i][half].at[2 * n]) : R(x[i][0].at[j]);
        const R v = kReadAdjacent ? R(x[i][half].at[2 * n + 1]) : R(x[i][1].at[j]);
        const T first = T(u * c.at[n] - v * sine.at[n]), second = T(u * sine.at[n] + v * c.at[n]);
        if (kWriteAdjacent) y[half].at[2 * n] = first, y[half].at[2 * n + 1] = second;
        else y[0].at[j] = first, y[1].at[j] = second;
      }
    }
    Data* to = reinterpret_cast<Data*>(head_of<T>(p.q_out, p.k_out, p.heads, b, s, h));
    to[out] = y[0], to[out + out_step] = y[1];
    if (!p.in_place) {
      const Data* from = reinterpret_cast<const Data*>(head_of<T>(p.q, p.k, p.heads, b, s, h));
      for (int j = lane; j < p.head_dim / N - 2 * lanes; j += lanes) {
        const int outside = j < start ? j : j + 2 * lanes;
        to[outside] = from[outside];
      }
    }
  }
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename T>
bool fits_fast(const Problem& p, int n) {
  int64_t counts = p.pairs | p.start | (p.in_place ? 0 : p.head_dim);
  for (const View* x : {&p.q, &p.k, &p.q_out, &p.k_out}) {
    if (x->data && (x->channel != 1 || reinterpret_cast<uintptr_t>(x->data) % (n * sizeof(T)))) return false;
    counts |= x->batch | x->seq | x->head;
  }
  const bool fits_grid = p.pairs <= kMaxThreads * n && p.batch * p.seq < INT_MAX && p.heads + p.k_heads <= 65535;
  return counts % n == 0 && fits_grid && !p.second_cos && !p.cos.head;
}

bool can_launch_early() {
  int device = 0, major = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  return kEarlyLaunch && major >= 9;
}

cudaError_t launch_fast(void (*kernel)(Problem), int n, int real_bytes, const Problem& p, cudaStream_t stream) {
  const int lanes = p.pairs / n, rows = ceil_div(p.heads + p.k_heads, kHeadsPerThread);
  const int head_blocks = ceil_div(rows, kMaxThreads / lanes), block_rows = ceil_div(rows, head_blocks);
  const int factor_bytes = 2 * p.pairs * real_bytes;
  const int tokens = std::clamp(kMinThreads / (lanes * block_rows), 1, std::min(64, kSharedBytes / factor_bytes));
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(ceil_div(p.batch * p.seq, tokens), head_blocks), dim3(lanes, block_rows, tokens),
                                  size_t(tokens * factor_bytes), stream, &early, can_launch_early() ? 1u : 0u};
  return cudaLaunchKernelEx(&config, kernel, p);
}

template <typename T, int N, int kPairs>
auto* for_pairing(const Problem& p) {
  if (p.read_adjacent == p.write_adjacent) return p.read_adjacent ? fast<T, N, kPairs, true, true> : fast<T, N, kPairs, false, false>;
  return p.read_adjacent ? fast<T, N, 0, true, false> : fast<T, N, 0, false, true>;
}

template <typename T>
cudaError_t launch(const Problem& p, cudaStream_t stream) {
  constexpr int wide = 16 / sizeof(T), real_bytes = sizeof(Real<T>);
  if (fits_fast<T>(p, wide)) {
    auto* kernel = p.pairs == 32    ? for_pairing<T, wide, 32>(p)
                   : p.pairs == 64  ? for_pairing<T, wide, 64>(p)
                   : p.pairs == 128 ? for_pairing<T, wide, 128>(p)
                                    : for_pairing<T, wide, 0>(p);
    return launch_fast(kernel, wide, real_bytes, p, stream);
  }
  if (fits_fast<T>(p, 2)) return launch_fast(for_pairing<T, 2, 0>(p), 2, real_bytes, p, stream);
  const unsigned blocks = std::min<int64_t>(p.batch * p.seq * (p.heads + p.k_heads), 1 << 20);
  general<T><<<blocks, 64, 2 * p.pairs * real_bytes, stream>>>(p);
  return cudaGetLastError();
}

}  // namespace

cudaError_t rotate(const Problem& p, Dtype dtype, cudaStream_t stream) {
  if (p.batch * p.seq * (p.heads + p.k_heads) == 0) return cudaSuccess;
  return for_dtype(dtype, [&](auto type) { return launch<decltype(type)>(p, stream); });
}

}  // namespace rope
