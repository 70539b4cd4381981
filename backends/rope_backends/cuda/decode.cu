// Chooses the decoding kernel and its shape.
#include <algorithm>

#include "decode.cuh"

namespace rope {
namespace {

constexpr int N = kStepVector;
constexpr unsigned kLongestGrid = 65535;

// Where v is wider than k and has no gaps, it is cut into heads as wide as k's, so that no lanes are idle.
void cut_v(Problem& p) {
  const int pieces = p.v_dim / p.head_dim;
  const bool dense = p.heads[kV] == 1 || (p.in[kV].head == p.v_dim && p.out[kV].head == p.v_dim);
  if (pieces > 1 && p.v_dim % p.head_dim == 0 && dense) {
    p.heads[kV] *= pieces;
    p.v_dim = p.in[kV].head = p.out[kV].head = p.head_dim;
  }
}

unsigned lane_count(const Problem& p, int part) { return moved_channels(p, part) / (2 * N); }

unsigned block_width(const Problem& p) {
  return 1 << log2_ceil(std::max({lane_count(p, kQ), lane_count(p, kK), lane_count(p, kV)}));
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

bool fits(const Problem& p, int element_bytes) {
  return p.norm != Norm::token && fits_pieces(p, element_bytes, N) && fits_32_bits(p) &&
         block_width(p) <= (p.norm == Norm::head ? kWarp : kStepThreads) &&
         std::max(p.batch, p.seq) <= kLongestGrid;
}

Stages stages_needed(const Problem& p) {
  if (!p.positions.data || p.start > 0 || block_width(p) * N != p.pairs || p.float32_weights)
    return Stages::any;
  for (int part : {kQ, kK, kV}) {
    if (!p.heads[part]) continue;
    const bool lacks_weight = p.norm == Norm::head && part != kV && !p.weights[part];
    if (p.scales[part] || lacks_weight || moved_channels(p, part) != 2 * p.pairs) return Stages::any;
  }
  return p.slots ? Stages::store : Stages::rotation;
}

template <typename T, typename Table, bool kNorm, Stages kStages>
cudaError_t launch(const Problem& p, cudaStream_t stream) {
  const dim3 block(block_width(p), kStepThreads / block_width(p));
  dim3 grid(0, p.seq, p.batch);
  StepFor<kStages> c;
  for (int i : {kQ, kK, kV}) {
    c.parts[i] = {in_vectors(p.in[i], N), in_vectors(p.out[i], N), p.weights[i], grid.x,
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
  c.row_bytes = p.cos.seq * (p.float32_tables ? sizeof(float) : sizeof(T));
  c.table_rows = p.table_rows;
  c.span = span_shape(p, N);
  c.sign = p.conjugate ? -1 : 1;
  c.eps = p.eps;
  c.norm_offset = weight_offset(p);
  c.inverse_width = 1.0f / p.head_dim;
  c.slots = p.slots;
  c.page = page_divisor(p);
  c.capacity = p.capacity;
  if constexpr (kStages == Stages::any) {
    c.rotation = p;
    c.multiplies = p.multiplies;
    c.float32_weights = p.float32_weights;
    for (int i : {kQ, kK, kV}) c.scales[i] = p.scales[i], c.lanes[i] = lane_count(p, i);
  }
  const auto kernel =
      p.read_adjacent ? decode<T, Table, kNorm, kStages, true> : decode<T, Table, kNorm, kStages, false>;
  return launch_early(kernel, {grid, block}, stream, p.overlaps_launch, c);
}

template <typename T, bool kNorm>
cudaError_t for_stages(const Problem& p, cudaStream_t stream) {
  return for_table<T, N>(p, [&](auto* table) {
    using Table = std::remove_pointer_t<decltype(table)>;
    if constexpr (sizeof(T) == 2 && !std::is_void_v<Table>) {
      const Stages stages = stages_needed(p);
      if (stages == Stages::rotation) return launch<T, Table, kNorm, Stages::rotation>(p, stream);
      if (stages == Stages::store) return launch<T, Table, kNorm, Stages::store>(p, stream);
    }
    return launch<T, Table, kNorm, Stages::any>(p, stream);
  });
}

}  // namespace

std::optional<cudaError_t> launch_decode(Problem p, Dtype dtype, cudaStream_t stream) {
  cut_v(p);
  return for_dtype(dtype, [&](auto type) -> std::optional<cudaError_t> {
    using T = decltype(type);
    if constexpr (sizeof(T) <= 4) {
      if (fits(p, sizeof(T)))
        return p.norm == Norm::head ? for_stages<T, true>(p, stream) : for_stages<T, false>(p, stream);
    }
    return std::nullopt;
  });
}

}  // namespace rope
