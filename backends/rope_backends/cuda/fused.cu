// Chooses the fused kernel and its shape. The rules were measured on Hopper.
#include <algorithm>

#include "fused.cuh"

namespace rope {
namespace {

constexpr unsigned kMostThreads = 512, kChunkTokens = 64, kMostChunks = 65535;

// More heads share more instructions, but their registers leave room for fewer threads. Factors that are
// computed or gathered cost enough to pay for that, and so do narrow vectors and a block's barrier.
template <typename T, int N, typename Table, Norm kNorm>
constexpr int kHeadsARow = N * sizeof(T) < 16 || std::is_void_v<Table> || kNorm == Norm::token ? 4 : 2;

struct Team {
  unsigned lanes, bits, rows;
};

Team team_of(const Problem& p, int part, int n) {
  const unsigned lanes = std::max(1, moved_channels(p, part) / (2 * n));
  const unsigned bits = log2_ceil(std::max<unsigned>(lanes, kWarp));
  return {lanes, bits, (1u << bits) / lanes};
}

// The warps that hold all of a token's heads, where a team is one warp.
unsigned token_warps(const Problem& p, int part, int n, int heads_a_row) {
  return ceil_div(p.heads[part], heads_a_row * team_of(p, part, n).rows);
}

// Whole teams. A warp for each of a row's heads measures best; for a norm over the token, a block must hold
// one token of q or k.
int64_t block_threads(const Problem& p, int n, int heads_a_row) {
  const unsigned team =
      1 << std::max({team_of(p, kQ, n).bits, team_of(p, kK, n).bits, team_of(p, kV, n).bits});
  if (p.norm != Norm::token) return std::max<unsigned>(heads_a_row * kWarp, team);
  const int64_t warps =
      std::max({1u, token_warps(p, kQ, n, heads_a_row), token_warps(p, kK, n, heads_a_row)});
  return int64_t(ceil_div(warps * kWarp, team)) * team;
}

template <typename T, int N>
ChainPart part_of(const Problem& p, int i, const Chain& c, unsigned threads, int heads_a_row) {
  const View &in = p.in[i], &out = p.out[i];
  const Team team = team_of(p, i, N);
  const bool by_token = p.norm == Norm::token && i != kV;
  unsigned rows = std::max(1u, ceil_div(p.heads[i], heads_a_row)), warps = 1;
  if (by_token) {
    // A token has whole warps, and a block has whole tokens.
    warps = std::max(1u, token_warps(p, i, N, heads_a_row));
    while (threads / kWarp % warps) ++warps;
    rows = warps * team.rows;
  }
  ChainPart part;
  part.in = in_vectors(in, N);
  part.out = in_vectors(out, N);
  part.in_step = rows * in.head * sizeof(T);
  part.out_step = rows * out.head * (p.scales[i] ? 1 : sizeof(T));
  part.ahead = (c.ahead / p.seq * in.batch + c.ahead_s * in.seq) * sizeof(T);
  part.wrap = (in.batch - p.seq * in.seq) * sizeof(T);
  part.weight = p.weights[i];
  part.scale = p.scales[i];
  part.slots = i == kQ ? nullptr : p.slots;
  part.rows = Divisor(rows);
  part.lanes = Divisor(team.lanes);
  part.heads = p.heads[i];
  part.team_bits = team.bits;
  part.rows_a_team = team.rows;
  part.rows_a_block = (threads >> team.bits) * team.rows;
  part.warps = Divisor(warps);
  part.inverse_count = 1.0f / (by_token ? p.heads[i] * p.head_dim : p.head_dim);
  return part;
}

template <typename T, int N, typename Table, Norm kNorm>
std::optional<cudaError_t> launch(const Problem& p, cudaStream_t stream) {
  constexpr int heads_a_row = kHeadsARow<T, N, Table, kNorm>;
  const int64_t threads = block_threads(p, N, heads_a_row);
  const bool sums_fit = kNorm == Norm::none || p.head_dim <= 2 * N * kWarp;
  if (threads > kMostThreads || !sums_fit) return std::nullopt;

  Chain c;
  c.seq = Divisor(p.seq);
  c.page = page_divisor(p);
  c.tokens = p.batch * p.seq;
  c.chunk = std::min(c.tokens, std::max(kChunkTokens, ceil_div(c.tokens, kMostChunks)));
  c.ahead = tokens_ahead(p, sizeof(T)) * (std::is_void_v<Table> ? 3 : 2) / 2;  // gathering takes longer
  c.ahead_s = c.ahead % p.seq;
  c.span = span_shape(p, N);
  c.capacity = p.capacity;
  c.eps = p.eps;
  c.norm_offset = weight_offset(p);
  c.multiplies = p.multiplies;
  c.float32_weights = p.float32_weights;
  dim3 grid(0, ceil_div(c.tokens, c.chunk));
  for (int i : {kQ, kK, kV}) {
    ChainPart& part = c.parts[i] = part_of<T, N>(p, i, c, threads, heads_a_row);
    part.first_block = grid.x;
    if (part.heads) grid.x += ceil_div(int64_t(c.chunk) * part.rows.value, part.rows_a_block);
  }
  c.first_k = c.parts[kK].first_block;
  c.first_v = c.parts[kV].first_block;
  const auto kernel = p.read_adjacent ? fused<T, N, heads_a_row, Table, kNorm, true>
                                      : fused<T, N, heads_a_row, Table, kNorm, false>;
  return launch_early(kernel, {grid, unsigned(threads)}, stream, p.overlaps_launch, p, c);
}

template <typename T, int N, typename Table>
std::optional<cudaError_t> for_norm(const Problem& p, cudaStream_t stream) {
  if (p.norm == Norm::head) return launch<T, N, Table, Norm::head>(p, stream);
  if (p.norm == Norm::token) return launch<T, N, Table, Norm::token>(p, stream);
  return launch<T, N, Table, Norm::none>(p, stream);
}

// With the widest vectors that the layout allows. Those of two elements are rare, so to save compiling they
// have only the kernels for any source of factors.
template <typename T, int N = 16 / sizeof(T)>
std::optional<cudaError_t> for_layout(const Problem& p, cudaStream_t stream) {
  const bool fits = fits_pieces(p, sizeof(T), N, joins_vectors<T, N>(p.read_adjacent));
  if constexpr (N == 2) {
    if (!fits) return std::nullopt;
    return for_norm<T, N, void>(p, stream);
  } else {
    if (!fits) return for_layout<T, N / 2>(p, stream);
    return for_table<T, N>(
        p, [&](auto* table) { return for_norm<T, N, std::remove_pointer_t<decltype(table)>>(p, stream); });
  }
}

}  // namespace

std::optional<cudaError_t> launch_fused(const Problem& p, Dtype dtype, cudaStream_t stream) {
  return for_dtype(dtype, [&](auto type) -> std::optional<cudaError_t> {
    if constexpr (sizeof(type) <= 4)
      return for_layout<decltype(type)>(p, stream);
    else
      return std::nullopt;
  });
}

}  // namespace rope
