// Chooses the lean kernel and its shape. The rules were measured on Hopper.
#include <algorithm>

#include "lean.cuh"

namespace rope {
namespace {

// From so many elements or tokens on, a common chain takes the kernels for many tokens.
constexpr int64_t kManyElements = 3 << 19, kManyTokenCount = 512;
constexpr int64_t kMostElementsOfAnyChain = 1 << 22;  // past that, the fused kernel is quicker
constexpr int64_t kMostKeptBytes = 1 << 20;           // of the table, in the L2 cache
constexpr int64_t kFewThreads = 1 << 13;  // up to so many, smaller blocks use more of the processors
constexpr unsigned kLongestGrid = 65535, kDeepestBlock = 64;

// Where v is wider than k and has no gaps, it is cut into heads as wide as k's, so that no lanes are idle.
void cut_v(Problem& p) {
  const int pieces = p.v_dim / p.head_dim;
  const bool dense = p.heads[kV] == 1 || (p.in[kV].head == p.v_dim && p.out[kV].head == p.v_dim);
  if (pieces > 1 && p.v_dim % p.head_dim == 0 && dense) {
    p.heads[kV] *= pieces;
    p.v_dim = p.in[kV].head = p.out[kV].head = p.head_dim;
  }
}

unsigned lane_count(const Problem& p, int part, int n) { return moved_channels(p, part) / (2 * n); }

unsigned block_width(const Problem& p, int n) {
  return 1 << log2_ceil(std::max({lane_count(p, kQ, n), lane_count(p, kK, n), lane_count(p, kV, n)}));
}

// The kernel counts in 32 bits, except in a cache.
bool fits_32_bits(const Problem& p) {
  const auto fits = [&](const View& x, int64_t heads) {
    return p.batch * x.batch + p.seq * x.seq + heads * x.head <= UINT_MAX;
  };
  for (int part : {kQ, kK, kV}) {
    const bool stored = p.slots && part != kQ;
    if (!fits(p.in[part], p.heads[part]) || !(stored || fits(p.out[part], p.heads[part]))) return false;
  }
  return fits(p.positions, 0) && p.cos.seq <= UINT_MAX / sizeof(float);
}

bool fits(const Problem& p, int element_bytes, int n) {
  return p.norm != Norm::token && fits_pieces(p, element_bytes, n) && fits_32_bits(p) &&
         block_width(p, n) <= (p.norm == Norm::head ? kWarp : kLeanThreads) &&
         std::max(p.batch, p.seq) <= kLongestGrid;
}

Stages stages_needed(const Problem& p, int n) {
  if (n == kFewTokens && !p.positions.data) return Stages::any;
  if (p.start > 0 || block_width(p, n) * n != p.pairs || p.float32_weights) return Stages::any;
  for (int part : {kQ, kK, kV}) {
    if (!p.heads[part]) continue;
    const bool lacks_weight = p.norm == Norm::head && part != kV && !p.weights[part];
    if (lacks_weight || moved_channels(p, part) != 2 * p.pairs) return Stages::any;
  }
  if (p.scales[kQ] || p.scales[kK] || p.scales[kV]) return Stages::fp8;
  return p.slots ? Stages::store : Stages::rotation;
}

// For many tokens, a warp's rows are heads of one token, unless that would leave many rows idle.
dim3 block_shape(const Problem& p, int n) {
  const unsigned width = block_width(p, n), rows = kLeanThreads / width;
  if (n == kFewTokens) return {width, head_count(p) * width <= kFewThreads ? ceil_div(rows, 2) : rows};
  const auto padded = [&](unsigned height) {
    int64_t heads = 0;
    for (int64_t own : p.heads) heads += ceil_div(own, height) * int64_t(height);
    return heads;
  };
  unsigned height = ceil_div(kWarp, width);
  while (8 * padded(height) > 9 * padded(1)) height /= 2;
  const unsigned tokens = std::min({rows / height, 1u << log2_ceil(p.seq), kDeepestBlock});
  return {width, rows / tokens, tokens};
}

template <typename T, int N, typename Table, bool kNorm, Stages kStages>
cudaError_t launch(const Problem& p, cudaStream_t stream) {
  const dim3 block = block_shape(p, N);
  dim3 grid(0, ceil_div(p.seq, block.z), p.batch);
  LeanFor<kStages> c;
  for (int i : {kQ, kK, kV}) {
    c.parts[i] = {in_vectors(p.in[i], N), in_vectors(p.out[i], N), p.weights[i], p.scales[i], grid.x,
                  unsigned(p.heads[i])};
    grid.x += ceil_div(p.heads[i], block.y);
  }
  c.first_k = c.parts[kK].first_block;
  c.first_v = c.parts[kV].first_block;
  c.positions = static_cast<const int64_t*>(p.positions.data);
  c.position_batch = p.positions.batch;
  c.position_seq = p.positions.seq;
  c.cos = p.cos.data;
  c.sin = p.sin;
  const int64_t entry_bytes = p.float32_tables ? sizeof(float) : sizeof(T);
  c.row_bytes = p.cos.seq * entry_bytes;
  c.table_rows = p.table_rows;
  c.span = span_shape(p, N);
  c.sign = p.conjugate ? -1 : 1;
  c.eps = p.eps;
  c.multiplies = p.multiplies;
  c.norm_offset = weight_offset(p);
  c.inverse_width = 1.0f / p.head_dim;
  c.slots = p.slots;
  c.page = page_divisor(p);
  c.capacity = p.capacity;
  c.table_bytes = p.cos.batch * entry_bytes;
  c.keeps_rows = p.batch * p.seq * 2 * p.pairs * entry_bytes <= kMostKeptBytes;
  c.batch = p.batch;
  c.seq = p.seq;
  c.ahead_b = tokens_ahead(p, sizeof(T)) / c.seq;
  c.ahead_s = tokens_ahead(p, sizeof(T)) % c.seq;
  if constexpr (kStages == Stages::any) {
    c.rotation = p;
    c.float32_weights = p.float32_weights;
    for (int i : {kQ, kK, kV}) c.lanes[i] = lane_count(p, i, N);
  }
  const auto kernel =
      p.read_adjacent ? lean<T, N, Table, kNorm, kStages, true> : lean<T, N, Table, kNorm, kStages, false>;
  return launch_early(kernel, {grid, block}, stream, p.overlaps_launch, c);
}

template <typename T, int N, bool kNorm>
std::optional<cudaError_t> for_stages(const Problem& p, cudaStream_t stream) {
  if (!fits(p, sizeof(T), N)) return std::nullopt;
  return for_table<T, N>(p, [&](auto* table) -> std::optional<cudaError_t> {
    using Table = std::remove_pointer_t<decltype(table)>;
    if constexpr (sizeof(T) == 2 && !std::is_void_v<Table>) {
      const Stages stages = stages_needed(p, N);
      if (stages == Stages::rotation) return launch<T, N, Table, kNorm, Stages::rotation>(p, stream);
      if (stages == Stages::store) return launch<T, N, Table, kNorm, Stages::store>(p, stream);
      if constexpr (N == kFewTokens) {
        if (stages == Stages::fp8) return launch<T, N, Table, kNorm, Stages::fp8>(p, stream);
      }
    }
    if constexpr (N == kFewTokens)
      return launch<T, N, Table, kNorm, Stages::any>(p, stream);
    else
      return std::nullopt;
  });
}

template <typename T, bool kNorm>
std::optional<cudaError_t> for_size(const Problem& p, cudaStream_t stream) {
  const int64_t elements = head_count(p) * p.head_dim;
  if constexpr (sizeof(T) == 2) {
    if (elements >= kManyElements || p.batch * p.seq >= kManyTokenCount) {
      if (const auto error = for_stages<T, kManyTokens, kNorm>(p, stream)) return error;
    }
  }
  return elements <= kMostElementsOfAnyChain ? for_stages<T, kFewTokens, kNorm>(p, stream) : std::nullopt;
}

}  // namespace

std::optional<cudaError_t> launch_lean(Problem p, Dtype dtype, cudaStream_t stream) {
  cut_v(p);
  return for_dtype(dtype, [&](auto type) -> std::optional<cudaError_t> {
    using T = decltype(type);
    if constexpr (sizeof(T) <= 4)
      return p.norm == Norm::head ? for_size<T, true>(p, stream) : for_size<T, false>(p, stream);
    else
      return std::nullopt;
  });
}

}  // namespace rope
