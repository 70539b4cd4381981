// A whole chain on aligned 16-bit tensors: norm, rotation, fp8 and the paged store.
#pragma once

#include "overlap.cuh"
#include "rows.cuh"
#include "stages.cuh"

namespace rope {

constexpr unsigned kMostThreads = 1024;

// What a kernel has code for. With few tokens, time is the length of that code.
enum Has : unsigned {
  kHeadNorm = 1,
  kTokenNorm = 2,
  kStore = 4,
  kFp8 = 8,
  kUnrotated = 16,  // channels outside the span, or a v of another width
  kPeriod = 32,     // tokens that have no position of their own
  kLookAhead = 64,
};

// q, k or v. Strides are in bytes, and addresses are moved back to where the token's row 0 would be.
struct ChainPart {
  const char* in;
  char* out;
  unsigned in_token, in_row, out_place, out_row;  // a place is a token, or a slot
  const char* weight;
  const float* scale;
  int page_gap;  // from the end of a page's slots to the next page
  unsigned lanes, first_row, rows;
};

struct Chain {
  Divisor rows;  // a token's rows are the heads of q, then of k, then of v
  unsigned tokens, first_k, first_v;
  unsigned half, ahead;  // vectors in half a span; tokens that the prefetch runs ahead
  ChainPart parts[3];
  const int64_t* slots;
  Divisor page, period;  // the positions, or the table's rows, repeat after a period of tokens
  unsigned capacity;
  float eps, norm_offset, inverse_width;
  bool multiplies;
};

// The mean square of all of a part's heads, where the block is one token.
__device__ inline float token_mean(float row_mean, const ChainPart& part) {
  __shared__ float means[kMostThreads];
  if (threadIdx.x == 0) means[threadIdx.y] = row_mean;
  __syncthreads();
  float sum = 0;
  for (unsigned row = threadIdx.x; row < part.rows; row += blockDim.x) sum += means[part.first_row + row];
  return lane_sum(sum, blockDim.x) / part.rows;
}

// A block is (lanes, rows), and a lane holds two vectors of N elements. Tokens lie on the `seq` axis alone.
// Table is the type of aligned tables, or void for any other source.
template <typename T, int N, typename Table, unsigned kHas, bool kAdjacent>
__global__ void __maxnreg__(kHas& kTokenNorm ? 56 : 64)
    fused(const __grid_constant__ Rotation p, const __grid_constant__ Chain c) {
  using Raw = Words<N * sizeof(T)>;
  constexpr bool by_token = kHas & kTokenNorm, has_norm = by_token || kHas & kHeadNorm;
  const unsigned lane = threadIdx.x, all_rows = blockIdx.x * blockDim.y + threadIdx.y;
  const unsigned token = by_token ? blockIdx.x : c.rows.quotient(all_rows);
  const unsigned row = by_token ? threadIdx.y : all_rows - token * c.rows.value;
  const auto index_of = [&](unsigned t) {
    return kHas & kPeriod ? t - c.period.quotient(t) * c.period.value : t;
  };
  const auto position_at = [&](unsigned t) {
    return static_cast<const int64_t*>(p.positions.data) + uint64_t(index_of(t)) * unsigned(p.positions.seq);
  };
  const bool has_positions = !(kHas & kPeriod) || p.positions.data;
  // With few tokens, the longest wait is for a position and then its factors, so that starts first.
  if (!(kHas & kLookAhead) && has_positions && (row | lane) == 0 && token < c.tokens)
    prefetch(position_at(token));

  const bool in_q = row < c.first_k, in_v = kHas & kStore && row >= c.first_v;
  const ChainPart& part = c.parts[!in_q + in_v];
  const unsigned half = in_v ? 0 : c.half, lanes = kHas & kUnrotated ? part.lanes : c.half;
  const bool live = (by_token ? row < c.rows.value : token < c.tokens) & (lane < lanes);
  if (!has_norm && !live) return;  // a norm's shuffles need the whole warp
  const bool rotates = kHas & kUnrotated ? lane < half : !in_v, weighted = has_norm && live && part.weight;
  const bool scaled = kHas & kFp8 && part.scale, stored = kHas & kStore && c.slots && !in_q;

  // A lane takes one vector from each half of the span, or else two from outside it.
  const unsigned start = unsigned(p.start) / N * bool(kHas & kUnrotated);
  const auto outside = [&](unsigned n) { return n < start ? n : n + 2 * half; };
  const bool in_span = !(kHas & kUnrotated) || rotates;
  const unsigned at[2] = {in_span ? start + lane : outside(lane - half),
                          in_span ? start + c.half + lane : outside(lane + lanes - 2 * half)};
  const char* head = part.in + uint64_t(token) * part.in_token + uint64_t(row) * part.in_row;
  const char* weight = part.weight + (by_token ? (row - part.first_row) * p.head_dim * sizeof(T) : 0);

  // All that a later token needs goes into the L2 cache. Before the wait, its position is only a guess.
  const unsigned own_bytes = ((lanes == half ? start : 0) + 2 * lane) * sizeof(Raw);
  const auto prefetch_token = [&](unsigned later) {
    prefetch(head + uint64_t(later) * part.in_token + own_bytes);
    const unsigned t = token + later;
    if (row == c.first_k && stored) prefetch(c.slots + t);
    if (row == 0 && rotates)
      prefetch_factors<Table>(p, has_positions ? __ldcg(position_at(t)) : index_of(t), lane * N);
  };
  if (live && (!(kHas & kLookAhead) || token < c.ahead)) {
    if (token == 0 && weighted) prefetch(weight + own_bytes);
    if (token == 0 && scaled) prefetch(part.scale);
    prefetch_token(0);
  }
  wait_then_release();

  // Every load goes out before any is used.
  const auto load = [&](const char* x) -> Vector<Raw, 2> {
    return {reinterpret_cast<const Raw*>(x)[at[0]], reinterpret_cast<const Raw*>(x)[at[1]]};
  };
  const int64_t position = live && has_positions ? __ldca(position_at(token)) : index_of(token);
  Vector<Raw, 2> raw = {}, raw_weights = {};
  if (live) raw = load(head);
  if (weighted) raw_weights = load(weight);
  const uint64_t place = live && stored ? __ldca(c.slots + token) : token;
  const float scale = scaled ? __ldca(part.scale) : 1;
  const unsigned first_pair[2] = {lane * (kAdjacent ? N / 2 : N), (c.half + lane) * (N / 2)};
  Factor<float> f[N];
  float sign;
  if (live && rotates)
    sign = lane_factors < T, N, kAdjacent ? N / 2 : N,
    Table > (p, 0, index_of(token), position, first_pair, f);
  if (kHas & kLookAhead && live && token + c.ahead < c.tokens) prefetch_token(c.ahead);

  float values[2 * N];
  unpack<T>(raw, values);
  if constexpr (has_norm) {
    float mean = lane_sum(sum_of_squares(values), blockDim.x) * c.inverse_width, weights[2 * N];
    if constexpr (by_token) mean = token_mean(mean, part);
    unpack<T>(raw_weights, weights);
    normalise(values, in_v ? 1 : inverse_root(mean + c.eps), weights, in_v ? 1 : c.norm_offset);
  }
  char* out = part.out + uint64_t(unsigned(place)) * part.out_place + uint64_t(row) * part.out_row;
  if constexpr (kHas & kStore) out += int64_t(int(c.page.quotient(place))) * part.page_gap;
  const auto store = [&](const auto& elements) {
    using Half = Words<sizeof(elements) / 2>;
    const auto halves = bit_cast<Vector<Half, 2>>(elements);
    if (live && (!stored || place < c.capacity))
      reinterpret_cast<Half*>(out)[at[0]] = halves.at[0], reinterpret_cast<Half*>(out)[at[1]] = halves.at[1];
  };
  const float gain = c.multiplies ? scale : __fdividef(1, scale);
  if (rotates) turn<kAdjacent>(values, f, sign);
  if (rotates || (has_norm && !in_v))
    raw = bit_cast<Vector<Raw, 2>>(rounded<T>(values));  // all else keeps its bits
  scaled ? store(quantised(values, gain)) : store(raw);
}

}  // namespace rope
