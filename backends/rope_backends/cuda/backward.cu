// Chooses the backward kernel and its shape. The rules were measured on Hopper.
#include <algorithm>

#include "backward.cuh"

namespace rope {
namespace {

constexpr unsigned kThreads = 64;
constexpr int kStaticSharedBytes = 1024;  // at most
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
  // A thread makes one round of loads if it can, and a block's weights fill at least a sector.
  const unsigned rounds = ceil_div(std::max(q.blocks, k.blocks), kSharesAtOnce);
  const unsigned height = std::min(1u << log2_ceil(rounds), kAddingThreads / 8),
                 width = kAddingThreads / height;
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
  const bool has_room_past_the_end = p.batch * p.seq < INT_MAX / 2;  // in the 31 bits that count tokens
  return p.head_dim <= 2 * N * kWarp && block_warps(p, N) * kWarp <= kMostBackwardThreads &&
         has_room_past_the_end;
}

template <typename T, int N>
BackwardPart part_of(const Backward& p, int i, const BackwardChain& c, int all_blocks,
                     const Scratch& scratch) {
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
  part.inverse_count = 1.0f / norm_count(p, i);

  const int64_t own_blocks = all_blocks * p.heads[i] / (p.heads[kQ] + p.heads[kK]);
  part.steps = ceil_div(c.tokens, std::max<int64_t>(own_blocks * c.rows_a_block / part.rows.value, 1));
  part.tokens_a_step = ceil_div(c.tokens, part.steps);
  const unsigned blocks =
      p.heads[i] ? ceil_div(int64_t(part.tokens_a_step) * part.rows.value, c.rows_a_block) : 0;
  part.shares = new_shares<T>(p, i, blocks, scratch);
  return part;
}

// As many as run at once, since each block then has the most steps for its share of dweight. It is 0 if the
// device has too little shared memory.
template <typename Kernel>
int block_count(Kernel kernel, const Shape& shape) {
  int device = 0, processors = 0, shared_bytes = 0, each = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
  cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  shared_bytes -= kStaticSharedBytes;
  if (shape.shared_bytes > size_t(shared_bytes)) return 0;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, shape.block.x, shape.shared_bytes);
  return processors * each;
}

template <typename T, int N, typename Table, Norm kNorm>
cudaError_t launch(const Backward& p, const Scratch& scratch, cudaStream_t stream) {
  const auto kernel =
      p.read_adjacent ? backward<T, N, Table, kNorm, true> : backward<T, N, Table, kNorm, false>;
  const unsigned threads = block_warps(p, N) * kWarp;
  Shape shape{0, threads, threads * Queue<QueuedInputs<T, N, Table, kNorm>>::kThreadBytes};
  const int blocks = block_count(kernel, shape);
  if (!blocks) return launch_any<T>(p, scratch, stream);

  BackwardChain c;
  c.seq_first = p.in[kQ].batch && p.in[kQ].batch < p.in[kQ].seq;
  c.inner = Divisor(c.seq_first ? p.batch : p.seq);
  c.lanes = Divisor(p.head_dim / (2 * N));
  c.tokens = p.batch * p.seq;
  c.rows_a_warp = rows_a_warp(p, N);
  c.rows_a_block = block_warps(p, N) * c.rows_a_warp;
  c.span = span_shape(p, N);
  c.eps = p.eps;
  c.norm_offset = weight_offset(p);
  c.float32_weights = p.float32_weights;
  for (int i : {kQ, kK}) c.parts[i] = part_of<T, N>(p, i, c, blocks, scratch);
  const Shares &q = c.parts[kQ].shares, &k = c.parts[kK].shares;
  shape.grid = q.blocks + k.blocks;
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
