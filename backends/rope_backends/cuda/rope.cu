// Chooses a kernel and its shape, for q and k in one launch.
#include <algorithm>
#include <climits>
#include <utility>

#include "fast.cuh"
#include "general.cuh"

namespace rope {
namespace {

constexpr int64_t kFewThreads = 1 << 15;  // up to here, the time is that of one thread
constexpr size_t kCachedBytes = 32 << 20;

bool is_aligned(const void* data, int bytes) { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }

int64_t head_count(const Problem& p) { return p.batch * p.seq * (p.heads[0] + p.heads[1]); }

template <typename T, int N>
bool fits_fast(const Problem& p) {
  int64_t counts = p.pairs | p.start | (p.in_place ? 0 : p.head_dim);
  for (const View* x : {&p.in[0], &p.in[1], &p.out[0], &p.out[1]}) {
    if (x->data && (x->channel != 1 || !is_aligned(x->data, N * sizeof(T)))) return false;
    counts |= x->batch | x->seq | x->head;
  }
  const bool fits_32_bits = (counts | head_count(p)) <= INT_MAX;
  const bool aligned_rows = is_aligned(p.frequencies, 16) && is_aligned(p.pair_axis, 16);
  return counts % N == 0 && aligned_rows && fits_32_bits && p.pairs <= kThreads * N && !p.second_cos &&
         !p.cos.head;
}

// Whether k's heads carry on where q's end, as in a packed QKV.
template <typename T>
bool k_follows_q(const View (&x)[2], int64_t q_heads) {
  return x[1].data == static_cast<T*>(x[0].data) + q_heads * x[0].head && x[0].batch == x[1].batch &&
         x[0].seq == x[1].seq && x[0].head == x[1].head;
}

template <typename T, int N, typename Table, int kHeads>
auto* kernel_for(const Problem& p) {
  if (p.read_adjacent)
    return p.write_adjacent ? fast<T, N, Table, kHeads, true, true> : fast<T, N, Table, kHeads, true, false>;
  return p.write_adjacent ? fast<T, N, Table, kHeads, false, true> : fast<T, N, Table, kHeads, false, false>;
}

template <typename T, int N, typename Table>
cudaError_t launch_fast(const Problem& p, cudaStream_t stream) {
  // A block's width is a power of two: idle lanes cost less than a head that straddles two warps.
  const unsigned width = 1 << log2_ceil(p.pairs / N), height = kThreads / width;
  // A second head shares the arithmetic of angles. With tables it is not worth its registers.
  const bool two_heads = head_count(p) * width > kFewThreads;
  constexpr int most = N > 2 && std::is_void_v<Table> ? 2 : 1;
  auto* kernel = two_heads ? kernel_for<T, N, Table, most>(p) : kernel_for<T, N, Table, 1>(p);

  // Results too large for the cache would only push the tables out of it.
  const bool streams = head_count(p) * 2 * p.pairs * sizeof(T) > kCachedBytes;
  const bool as_one = k_follows_q<T>(p.in, p.heads[0]) && k_follows_q<T>(p.out, p.heads[0]);
  unsigned blocks = 0;
  const auto part = [&](int i, unsigned heads) {
    const unsigned each = ceil_div(heads, two_heads ? most : 1), rows = p.batch * p.seq * each;
    const unsigned first_block = std::exchange(blocks, blocks + ceil_div(rows, height));
    return Part<T>{{p.in[i], p.start}, {p.out[i], p.start}, Divisor(std::max(each, 1u)), heads, rows,
                   first_block};
  };
  const Launch<T> launch{
      {part(0, p.heads[0] + as_one * p.heads[1]), part(1, as_one ? 0 : p.heads[1])}, Divisor(p.seq), streams};

  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks, {width, height}, 0, stream, &early, p.overlaps_launch};
  return cudaLaunchKernelEx(&config, kernel, Rotation(p), launch);
}

template <typename T, int N>
cudaError_t for_source(const Problem& p, cudaStream_t stream) {
  const int bytes = std::min<int>(16, N * (p.float32_tables ? 4 : sizeof(T)));
  const bool aligned_tables = p.table_rows && !p.pair_axis && p.cos.channel == 1 &&
                              (p.cos.batch | p.cos.seq) % N == 0 && is_aligned(p.cos.data, bytes) &&
                              is_aligned(p.sin, bytes);
  if (!aligned_tables) return launch_fast<T, N, void>(p, stream);
  return p.float32_tables ? launch_fast<T, N, float>(p, stream) : launch_fast<T, N, T>(p, stream);
}

template <typename T>
cudaError_t launch(const Problem& p, cudaStream_t stream) {
  constexpr int wide = 16 / sizeof(T);
  if (fits_fast<T, wide>(p)) return for_source<T, wide>(p, stream);
  if (fits_fast<T, 2>(p)) return for_source<T, 2>(p, stream);
  general<T><<<std::min<int64_t>(head_count(p), 1 << 20), 64, 2 * p.pairs * sizeof(Real<T>), stream>>>(p);
  return cudaGetLastError();
}

}  // namespace

cudaError_t rotate(const Problem& p, Dtype dtype, cudaStream_t stream) {
  if (head_count(p) == 0) return cudaSuccess;
  return for_dtype(dtype, [&](auto type) { return launch<decltype(type)>(p, stream); });
}

}  // namespace rope
