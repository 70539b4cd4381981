// Chooses the fused kernel's shape.
#include <algorithm>
#include <climits>
#include <utility>

#include "fused.cuh"

namespace rope {
namespace {

constexpr unsigned kThreads = 128;
constexpr int64_t kBytesAhead =
    5 << 20;  // more than all running blocks read, and a small part of the L2 cache

// Puts all tokens on the `seq` axis. False if no one stride steps through them.
bool flatten(View& x, const Problem& p) {
  if (p.seq == 1) x.seq = x.batch;
  return std::exchange(x.batch, 0) == p.seq * x.seq || p.batch == 1 || p.seq == 1;
}

// A problem with a batch of 1.
struct Flat : Problem {
  int64_t period;
};

std::optional<Flat> flattened(const Problem& given) {
  Flat p{given, given.seq};
  if (View& by_token = p.positions.data ? p.positions : p.cos; by_token.batch) {
    if (!flatten(by_token, p)) return std::nullopt;
    p.period = p.batch * p.seq;
    if (!p.positions.data) p.table_rows = p.period;
  }
  for (int part : {kQ, kK, kV})
    if (!flatten(p.in[part], p) || !((p.slots && part != kQ) || flatten(p.out[part], p))) return std::nullopt;
  p.seq *= std::exchange(p.batch, 1);
  return p;
}

// Where v is wider than k and has no gaps, it is cut into heads as wide as k's.
void cut_v(Problem& p) {
  const int pieces = p.v_dim / p.head_dim;
  const bool dense = p.heads[kV] == 1 || (p.in[kV].head == p.v_dim && p.out[kV].head == p.v_dim);
  if (pieces > 1 && p.v_dim % p.head_dim == 0 && dense)
    p.heads[kV] *= pieces, p.v_dim = p.in[kV].head = p.out[kV].head = p.head_dim;
}

// The channels of a head that must be moved.
int moved(const Problem& p, int part) {
  if (!p.heads[part]) return 0;
  return part == kV ? p.v_dim : p.in_place[part] && p.norm == Norm::none ? 2 * p.pairs : p.head_dim;
}

template <int N>
unsigned row_width(const Problem& p) {
  return 1 << log2_ceil(std::max({moved(p, kQ), moved(p, kK), moved(p, kV)}) / (2 * N));
}

int64_t page_gap(const Problem& p, int part) {
  return p.slots && part != kQ ? p.out[part].batch - p.page * p.out[part].seq : 0;
}

template <typename T, int N>
bool fits(const Problem& p) {
  int64_t counts = p.pairs | p.start, sizes = p.capacity | head_count(p) | p.positions.seq;
  for (int part : {kQ, kK, kV}) {
    const int out_size = p.scales[part] ? 1 : sizeof(T);
    for (const auto& [x, size] : {std::pair(p.in[part], int(sizeof(T))), std::pair(p.out[part], out_size)}) {
      if (x.data && (x.channel != 1 || !is_aligned(x.data, N * size))) return false;
      counts |= x.batch | x.seq | x.head, sizes |= x.seq | x.head | std::abs(page_gap(p, part)) * size;
    }
    if (moved(p, part) % (2 * N) || !is_aligned(p.weights[part], N * sizeof(T))) return false;
  }
  const unsigned width = row_width<N>(p);
  const bool sums_fit = width <= (p.norm == Norm::none ? kThreads : kWarp) &&
                        (p.norm != Norm::token || head_count(p) / p.seq * width <= kMostThreads);
  return counts % N == 0 && sizes <= INT_MAX && sums_fit && has_lane_factors(p) &&
         p.read_adjacent == p.write_adjacent;
}

template <typename T, int N, typename Table, unsigned kHas>
cudaError_t launch(const Flat& p, cudaStream_t stream) {
  unsigned rows = 0;
  int64_t token_bytes = 0;
  const auto part = [&](int i) {
    const unsigned first_row = std::exchange(rows, rows + p.heads[i]), size = p.scales[i] ? 1 : sizeof(T);
    const unsigned in_row = p.in[i].head * sizeof(T), out_row = p.out[i].head * size;
    token_bytes += p.heads[i] * moved(p, i) * sizeof(T);
    return ChainPart{static_cast<char*>(p.in[i].data) - int64_t(first_row) * in_row,
                     static_cast<char*>(p.out[i].data) - int64_t(first_row) * out_row,
                     unsigned(p.in[i].seq * sizeof(T)),
                     in_row,
                     unsigned(p.out[i].seq * size),
                     out_row,
                     static_cast<const char*>(p.weights[i]),
                     p.scales[i],
                     int(page_gap(p, i) * size),
                     unsigned(moved(p, i) / (2 * N)),
                     first_row,
                     unsigned(p.heads[i])};
  };
  const ChainPart q = part(kQ), k = part(kK), v = part(kV);
  // Absent weights are read as zeros.
  const float offset = p.weights[kQ] || p.weights[kK] ? p.norm_offset : 1;
  const Chain chain{Divisor(rows),
                    unsigned(p.seq),
                    k.first_row,
                    v.first_row,
                    unsigned(p.pairs / N),
                    ceil_div(kBytesAhead, token_bytes),
                    {q, k, v},
                    p.slots,
                    Divisor(std::max<int64_t>(p.page, 1)),
                    Divisor(p.period),
                    unsigned(p.capacity),
                    float(p.eps),
                    offset,
                    1.0f / p.head_dim,
                    p.multiplies};
  // A norm over the token has a block for each, of whole warps.
  const unsigned width = row_width<N>(p), warp_rows = ceil_div(kWarp, width);
  const unsigned height = kHas & kTokenNorm ? ceil_div(rows, warp_rows) * warp_rows : kThreads / width;
  const unsigned blocks = kHas & kTokenNorm ? p.seq : ceil_div(head_count(p), height);
  const auto kernel = p.read_adjacent ? fused<T, N, Table, kHas, true> : fused<T, N, Table, kHas, false>;
  return launch_early(kernel, blocks, {width, height}, stream, p, chain);
}

unsigned needs(const Flat& p) {
  bool unrotated = p.start > 0;
  for (int part : {kQ, kK, kV}) unrotated |= p.heads[part] && moved(p, part) != 2 * p.pairs;
  return kHeadNorm * (p.norm == Norm::head) | kTokenNorm * (p.norm == Norm::token) | kStore * bool(p.slots) |
         kFp8 * (p.scales[kQ] || p.scales[kK] || p.scales[kV]) | kUnrotated * unrotated |
         kPeriod * (!p.positions.data || p.period < p.seq);
}

// With the first kernel that has all that is needed.
template <typename T, int N, typename Table, unsigned kHas, unsigned... kOthers>
cudaError_t launch_first(const Flat& p, cudaStream_t stream) {
  if constexpr (sizeof...(kOthers))
    if (needs(p) & ~kHas) return launch_first<T, N, Table, kOthers...>(p, stream);
  return launch<T, N, Table, kHas>(p, stream);
}

template <typename T, int N>
cudaError_t for_stages(const Flat& p, cudaStream_t stream) {
  constexpr unsigned plain = N == 8 ? kLookAhead : 0, norm = plain | kHeadNorm;
  constexpr unsigned any = kStore | kFp8 | kUnrotated | kPeriod;
  return for_table<T, N>(p, [&](auto* table) {
    using Table = std::remove_pointer_t<decltype(table)>;
    if constexpr (N == 8)
      if (p.norm == Norm::token) return launch<T, N, Table, plain | any | kTokenNorm>(p, stream);
    return launch_first<T, N, Table, plain, plain | kStore, plain | kStore | kFp8, plain | any,  //
                        norm, norm | kStore, norm | kStore | kFp8, norm | any>(p, stream);
  });
}

// With few tokens, twice the threads each do half as much.
template <typename T>
std::optional<cudaError_t> for_size(const Flat& p, cudaStream_t stream) {
  const bool narrow = p.norm != Norm::token && fits<T, 4>(p);
  if (fits<T, 8>(p) && !(narrow && has_few_elements(p))) return for_stages<T, 8>(p, stream);
  if (narrow) return for_stages<T, 4>(p, stream);
  return std::nullopt;
}

}  // namespace

std::optional<cudaError_t> launch_fused(const Problem& problem, Dtype dtype, cudaStream_t stream) {
  std::optional<Flat> p = flattened(problem);
  if (!p || (dtype != Dtype::bf16 && dtype != Dtype::f16)) return std::nullopt;
  cut_v(*p);
  return dtype == Dtype::bf16 ? for_size<__nv_bfloat16>(*p, stream) : for_size<__half>(*p, stream);
}

}  // namespace rope
