// Chooses a kernel and its shape, for q and k in one launch.
#include <algorithm>
#include <array>
#include <climits>
#include <utility>

#include "fast.cuh"
#include "staged.cuh"

namespace rope {
namespace {

constexpr int64_t kFewThreads = 1 << 19;    // up to so many, the time is mostly that of one thread
constexpr int64_t kLeanElements = 1 << 21;  // up to so many, the lean kernel is quicker than the plain one
constexpr unsigned kChunkTokens = 1024, kMostChunks = 65535;

int copied_channels(const Problem& p) { return p.in_place[kQ] ? 0 : p.head_dim - 2 * p.pairs; }

template <int N>
int lane_count(const Problem& p) {
  return ceil_div(2 * p.pairs + copied_channels(p), 2 * N);
}

template <typename T, int N>
bool fits_fast(const Problem& p) {
  int64_t counts = p.pairs | p.start | (p.in_place[kQ] ? 0 : p.head_dim);
  for (const View* x : {&p.in[0], &p.in[1], &p.out[0], &p.out[1]}) {
    if (x->data && (x->channel != 1 || !is_aligned(x->data, N * sizeof(T)))) return false;
    counts |= x->batch | x->seq | x->head;
  }
  const bool fits_32_bits = (counts | head_count(p)) <= INT_MAX;
  return counts % N == 0 && fits_32_bits && lane_count<N>(p) <= kThreads && has_lane_factors(p);
}

// Whether k's heads carry on where q's end, as in a packed QKV.
template <typename T>
bool k_follows_q(const View (&x)[3], int64_t q_heads) {
  return x[1].data == static_cast<T*>(x[0].data) + q_heads * x[0].head && x[0].batch == x[1].batch &&
         x[0].seq == x[1].seq && x[0].head == x[1].head;
}

template <typename T, int N, typename Table, int kHeads, bool kLean>
cudaError_t launch_fast(const Problem& p, unsigned width, cudaStream_t stream, int heads_a_row = kHeads) {
  // Blocks follow memory. They go back from k to q after each chunk, while its factors are still in the
  // cache.
  const bool heads_first = p.in[0].seq && p.in[0].seq < p.in[0].head;
  const unsigned tokens = p.batch * p.seq, height = kThreads / width;
  const unsigned chunks = heads_first ? 1 : std::min(ceil_div(tokens, kChunkTokens), kMostChunks);
  const unsigned chunk = ceil_div(tokens, chunks);
  unsigned blocks = 0;
  const auto part = [&](int i, unsigned heads) {
    const unsigned rows_a_token = ceil_div(heads, heads_a_row), rows = chunk * rows_a_token;
    const unsigned first_block = std::exchange(blocks, blocks + ceil_div(rows, height));
    const Divisor inner(heads_first ? chunk : std::max(rows_a_token, 1u));
    return Part<T>{{p.in[i], p.start}, {p.out[i], p.start}, inner, heads, rows_a_token, rows, first_block};
  };
  const bool as_one = k_follows_q<T>(p.in, p.heads[0]) && k_follows_q<T>(p.out, p.heads[0]);
  const Part<T> q = part(0, p.heads[0] + as_one * p.heads[1]), k = part(1, as_one ? 0 : p.heads[1]);
  const int half = p.pairs / N, length = p.head_dim / N, end = length - p.start / N;
  const Launch<T> launch{{q, k}, Divisor(p.seq), tokens, chunk,      lane_count<N>(p),
                         half,   length,         end,    heads_first};

  static constexpr std::array kernels{
      fast<T, N, Table, kHeads, kLean, false, false>, fast<T, N, Table, kHeads, kLean, false, true>,
      fast<T, N, Table, kHeads, kLean, true, false>, fast<T, N, Table, kHeads, kLean, true, true>};
  const auto kernel = kernels[2 * p.read_adjacent + p.write_adjacent];
  return launch_early(kernel, {{blocks, chunks}, {width, height}}, stream, p.overlaps_launch, p, launch);
}

template <typename T, int N, typename Table>
cudaError_t for_shape(const Problem& p, cudaStream_t stream) {
  // Idle lanes cost less than a head that straddles two warps, though they leave less time to spare.
  const unsigned lanes = lane_count<N>(p), padded = 1 << log2_ceil(lanes);
  if constexpr (N * sizeof(T) < 16) {
    if (const auto error = launch_staged<T, N>(p, stream)) return *error;
    // More heads keep as many bytes in flight. Across wide gaps, memory does better with fewer.
    constexpr int heads = 16 / (N * sizeof(T));
    const bool wide_gaps = p.in_place[kQ] && 4 * p.pairs <= p.head_dim;
    return launch_fast<T, N, Table, heads, false>(p, wide_gaps ? padded : lanes, stream,
                                                  wide_gaps ? 1 : heads);
  } else if constexpr (std::is_void_v<Table>) {
    // Further heads share the arithmetic, where there is too much of it.
    if (p.pair_axis || !p.frequencies) return launch_fast<T, N, void, 3, false>(p, padded, stream);
    const bool lean = padded == lanes && !copied_channels(p);
    return lean ? launch_fast<T, N, Angles, 1, true>(p, padded, stream)
                : launch_fast<T, N, Angles, 2, false>(p, padded, stream);
  } else {
    const bool lean = (head_count(p) * padded <= kFewThreads || padded > lanes) && !copied_channels(p);
    return lean ? launch_fast<T, N, Table, 1, true>(p, padded, stream)
                : launch_fast<T, N, Table, 1, false>(p, padded, stream);
  }
}

// With the widest accesses that the layout allows.
template <typename T, int N = 16 / sizeof(T)>
cudaError_t launch(const Problem& p, Dtype dtype, cudaStream_t stream) {
  if (fits_fast<T, N>(p))
    return for_table<T, N>(
        p, [&](auto* table) { return for_shape<T, N, std::remove_pointer_t<decltype(table)>>(p, stream); });
  if constexpr (N > 1) return launch<T, N / 2>(p, dtype, stream);
  return launch_general(p, dtype, stream);
}

}  // namespace

cudaError_t rotate(const Problem& p, Dtype dtype, cudaStream_t stream) {
  if (head_count(p) == 0) return cudaSuccess;
  const bool chain =
      p.norm != Norm::none || p.scales[kQ] || p.scales[kK] || p.slots || p.in_place[kQ] != p.in_place[kK];
  // With no table's row to wait for, the plain kernel is as quick at any size.
  const bool by_position = p.positions.data && p.table_rows && !p.pair_axis;
  if (chain || (by_position && head_count(p) * p.head_dim <= kLeanElements)) {
    if (const auto error = launch_lean(p, dtype, stream)) return *error;
  }
  if (chain) {
    const auto error = launch_fused(p, dtype, stream);
    return error ? *error : launch_general(p, dtype, stream);
  }
  return for_dtype(dtype, [&](auto type) { return launch<decltype(type)>(p, dtype, stream); });
}

}  // namespace rope
