// Chooses the backward kernel and its shape. The rules were measured on Hopper.
#include <algorithm>

#include "backward.cuh"

namespace rope {
namespace {

constexpr unsigned kThreads = 128;
constexpr int64_t kHeadBlocks = 2640;
constexpr int64_t kTokenBlocks = 264;
constexpr bool kLooksAhead = true;
constexpr bool kStrided = true;
constexpr int64_t kGeneralBlocks = 2048, kGeneralSums = 1 << 22;

// The elements that share a norm. Each has a weight.
int64_t norm_count(const Problem& p, int part) {
  return p.head_dim * (p.norm == Norm::token ? p.heads[part] : 1);
}

template <typename T>
Shares new_shares(const Backward& p, int part, unsigned blocks, const Scratch& scratch) {
  const int64_t count = norm_count(p, part);
  return {p.weight_gradients[part] ? scratch(blocks * count * sizeof(Real<T>)) : nullptr, blocks, count};
}

template <typename T>
cudaError_t add_up(const Backward& p, const Shares& q, const Shares& k, cudaStream_t stream) {
  if (!p.weight_gradients[kQ] && !p.weight_gradients[kK]) return cudaSuccess;
  // A thread adds about 16 shares, and a block's weights fill at least a sector.
  const unsigned height = std::min(1u << log2_ceil(std::max(q.blocks, k.blocks) / 16), kAddingThreads / 8);
  const unsigned width = std::max(8u, 256 / height);
  const Shape shape{{ceil_div(std::max(q.count, k.count), width), 2}, {width, height}};
  const auto kernel = p.float32_weights ? add_up_shares<Real<T>, float> : add_up_shares<Real<T>, T>;
  const Totals totals{{q, k}, {p.weight_gradients[kQ], p.weight_gradients[kK]}};
  return launch_early(kernel, shape, stream, p.overlaps_launch, totals);
}

template <typename T>
cudaError_t launch_any(const Backward& p, const Scratch& scratch, cudaStream_t stream) {
  Shares shares[2];
  for (int part : {kQ, kK}) {
    const int64_t count = std::max<int64_t>(norm_count(p, part), 1);
    const int64_t groups = p.batch * p.seq * p.heads[part] * p.head_dim / count;
    const unsigned blocks = std::min<int64_t>({groups, kGeneralBlocks, ceil_div(kGeneralSums, count)});
    shares[part] = new_shares<T>(p, part, blocks, scratch);
    if (blocks) general_backward<T><<<blocks, kWarp, 0, stream>>>(p, part, shares[part]);
    if (const cudaError_t error = cudaGetLastError()) return error;
  }
  return add_up<T>(p, shares[kQ], shares[kK], stream);
}

unsigned rows_a_warp(const Problem& p, int n) { return kWarp / (p.head_dim / (2 * n)); }

// For a norm over the token, a block must hold one token of q or k.
int64_t block_warps(const Problem& p, int n) {
  if (p.norm == Norm::head) return kThreads / kWarp;
  const int64_t warps = ceil_div(std::max(p.heads[kQ], p.heads[kK]), rows_a_warp(p, n));
  return warps * ceil_div(kThreads / kWarp, warps);
}

template <typename T, int N>
bool fits(const Backward& p) {
  Problem with_gradients = p;
  std::copy_n(p.gradients, 2, with_gradients.in);
  if (!head_count(p) || !fits_pieces(p, sizeof(T), N) || !fits_pieces(with_gradients, sizeof(T), N))
    return false;
  if (p.head_dim > 2 * N * kWarp || block_warps(p, N) * kWarp > kMostBackwardThreads) return false;
  // Rows are counted in 31 bits, with the idle ones and those of a last step past the end.
  const int64_t most_rows =
      p.norm == Norm::token ? p.batch * p.seq * block_warps(p, N) * kWarp : head_count(p);
  return most_rows < INT_MAX / 4;
}

template <typename T, int N>
BackwardPart part_of(const Backward& p, int i, const BackwardChain& c, const Scratch& scratch) {
  const bool by_token = p.norm == Norm::token;
  unsigned warps = by_token ? std::max(1u, ceil_div(p.heads[i], c.rows_a_warp)) : 1;
  while (block_warps(p, N) % warps) ++warps;
  BackwardPart part;
  part.x = in_vectors(p.in[i], N);
  part.gradient = in_vectors(p.gradients[i], N);
  part.dx = in_vectors(p.out[i], N);
  part.weight = p.weights[i];
  part.rows = Divisor(by_token ? warps * c.rows_a_warp : std::max<int64_t>(p.heads[i], 1));
  part.warps = Divisor(warps);
  part.heads = p.heads[i];
  part.all_rows = p.heads[i] ? p.batch * p.seq * part.rows.value : 0;
  part.inverse_count = 1.0f / norm_count(p, i);

  const unsigned all_steps = ceil_div(part.all_rows, c.rows_a_block);
  const int64_t wanted = (by_token ? kTokenBlocks : kHeadBlocks) * p.heads[i] / (p.heads[kQ] + p.heads[kK]);
  part.steps = std::max(1u, ceil_div(all_steps, std::max<int64_t>(wanted, 1)));
  part.shares = new_shares<T>(p, i, ceil_div(all_steps, part.steps), scratch);
  part.jump = c.rows_a_block * (kStrided ? 1 : part.steps);
  part.stride = c.rows_a_block * (kStrided ? part.shares.blocks : 1);
  return part;
}

template <typename T, int N, typename Table, Norm kNorm>
cudaError_t launch(const Backward& p, const Scratch& scratch, cudaStream_t stream) {
  BackwardChain c;
  c.seq = Divisor(p.seq);
  c.lanes = Divisor(p.head_dim / (2 * N));
  c.rows_a_warp = rows_a_warp(p, N);
  c.rows_a_block = block_warps(p, N) * c.rows_a_warp;
  c.span = span_shape(p, N);
  c.eps = p.eps;
  c.norm_offset = weight_offset(p);
  c.float32_weights = p.float32_weights;
  c.looks_ahead = kLooksAhead;
  for (int i : {kQ, kK}) c.parts[i] = part_of<T, N>(p, i, c, scratch);
  const Shares &q = c.parts[kQ].shares, &k = c.parts[kK].shares;
  const Shape shape{q.blocks + k.blocks, unsigned(block_warps(p, N) * kWarp),
                    c.rows_a_block * p.head_dim * sizeof(float)};
  const auto kernel =
      p.read_adjacent ? backward<T, N, Table, kNorm, true> : backward<T, N, Table, kNorm, false>;
  if (const cudaError_t error = launch_early(kernel, shape, stream, p.overlaps_launch, p, c)) return error;
  return add_up<T>(p, q, k, stream);
}

// With the widest vectors that the layout allows, down to four elements.
template <typename T, int N = 16 / sizeof(T)>
cudaError_t for_layout(const Backward& p, const Scratch& scratch, cudaStream_t stream) {
  if constexpr (N < 4) {
    return launch_any<T>(p, scratch, stream);
  } else {
    if (!fits<T, N>(p)) return for_layout<T, N / 2>(p, scratch, stream);
    return for_table<T, N>(p, [&](auto* table) {
      using Table = std::remove_pointer_t<decltype(table)>;
      return p.norm == Norm::token ? launch<T, N, Table, Norm::token>(p, scratch, stream)
                                   : launch<T, N, Table, Norm::head>(p, scratch, stream);
    });
  }
}

}  // namespace

cudaError_t rotate_backward(const Backward& p, Dtype dtype, const Scratch& scratch, cudaStream_t stream) {
  return for_dtype(dtype, [&](auto type) { return for_layout<decltype(type)>(p, scratch, stream); });
}

}  // namespace rope
