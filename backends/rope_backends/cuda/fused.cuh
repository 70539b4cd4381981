// The chain of stages.cuh for many tokens, whose time should be that of moving their bytes.
//
// - A row of threads takes several heads of one token. They share its factors, weights and addresses, which
//   take more instructions than a head does.
// - A warp holds as many whole rows as fit, so a norm needs only shuffles, and few lanes are ever idle.
// - A norm's registers leave room for too few threads to wait for a position and then for its row of the
//   table. So each thread prefetches what the same thread of a later token will read.
#pragma once

#include "overlap.cuh"
#include "stages.cuh"

namespace rope {

// q, k or v. Row r of a token takes the heads r, r + rows, r + 2·rows and so on.
struct ChainPart {
  Heads in, out;
  int64_t in_step, out_step;  // bytes from one of a row's heads to the next
  int64_t ahead, wrap;        // bytes to the later token, and further ones if s wraps round on the way
  const void* weight;
  const float* scale;
  const int64_t* slots;
  Divisor rows, lanes;  // of a token, and of a row
  unsigned heads, first_block;
  // A team is 2^team_bits threads: a warp, or the warps that one long row needs.
  unsigned team_bits, rows_a_team, rows_a_block;
  Divisor warps;        // that share a norm over the token
  float inverse_count;  // of the elements that share a norm
};

struct Chain {
  Divisor seq, page;
  unsigned tokens, chunk;     // in all, and along the grid's first axis
  unsigned first_k, first_v;  // blocks
  unsigned ahead, ahead_s;    // tokens to the later one, and that modulo seq
  SpanShape span;
  unsigned capacity;
  float eps, norm_offset;
  bool multiplies, float32_weights;
  ChainPart parts[3];
};

// What falls to one thread. `h` is the first of its heads.
struct Work {
  unsigned token, b, s, h, lane;
  bool live;
};

// Blocks go through q, k and v for one chunk of tokens at a time, so k finds its factors still in the cache.
__device__ inline Work find_work(const Chain& c, const ChainPart& part) {
  const unsigned team = threadIdx.x >> part.team_bits;
  const auto [row_in_team, lane] = part.lanes.divide(threadIdx.x - (team << part.team_bits));
  const unsigned row =
      (blockIdx.x - part.first_block) * part.rows_a_block + team * part.rows_a_team + row_in_team;
  const auto [in_chunk, h] = part.rows.divide(row);
  const unsigned token = blockIdx.y * c.chunk + in_chunk;
  const auto [b, s] = c.seq.divide(token);
  const bool live =
      (row_in_team < part.rows_a_team) & (in_chunk < c.chunk) & (token < c.tokens) & (h < part.heads);
  return {token, b, s, h, lane, live};
}

// A later token's slot, and its rows of the tables: one for each of the first axes. One row of threads calls
// it.
template <typename T, int N, typename Table>
__device__ void prefetch_token(const Rotation& p, const Chain& c, unsigned token, unsigned lane) {
  if (c.parts[kK].slots) prefetch(c.parts[kK].slots + token);
  const uint2 place = c.seq.divide(token);
  constexpr int most_axes = std::is_void_v<Table> ? 3 : 1;
  const int64_t* at = position_address(p, place.x, place.y);
  uint64_t positions[most_axes];
#pragma unroll
  for (int axis = 0; axis < most_axes; ++axis)
    positions[axis] = p.positions.data ? __ldca(at + min(axis, p.axes - 1) * p.positions.head) : place.y;
#pragma unroll
  for (const uint64_t position : positions) {
    if (position >= p.table_rows) return;
    using Entry = std::conditional_t<std::is_void_v<Table>, T, Table>;
    const int64_t column = lane * N * (std::is_void_v<Table> ? p.cos.channel : 1);
    const int64_t entry_bytes = std::is_void_v<Table> && p.float32_tables ? sizeof(float) : sizeof(Entry);
    const int64_t bytes = (place.x * p.cos.batch + position * p.cos.seq + column) * entry_bytes;
    prefetch(static_cast<const char*>(p.cos.data) + bytes);
    prefetch(static_cast<const char*>(p.sin) + bytes);
  }
}

// Adjacent pairs lie within a vector, so two narrow ones can be neighbours.
template <typename T, int N>
__host__ __device__ constexpr bool joins_vectors(bool adjacent) {
  return adjacent && N * sizeof(T) < 16;
}

// The fewest with which nothing spills. Left alone, the compiler takes more, and fewer threads run at once.
template <typename T, int N, typename Table>
constexpr int most_registers(Norm norm) {
  const bool widest = N * sizeof(T) == 16;
  if (std::is_void_v<Table>) return widest ? 112 : 72;
  if (norm == Norm::token) return N < 8 ? 80 : 104;
  if (N < 8) return widest ? 56 : 64;
  if (norm == Norm::head) return std::is_same_v<Table, float> ? 80 : 88;
  return 72;
}

// A thread has up to kHeads pieces, of two vectors of N elements each. Table is the type of aligned tables,
// or void for any other source of factors.
template <typename T, int N, int kHeads, typename Table, Norm kNorm, bool kAdjacent>
__global__ void __maxnreg__((most_registers<T, N, Table>(kNorm)))
    fused(const __grid_constant__ Rotation p, const __grid_constant__ Chain c) {
  const bool in_q = blockIdx.x < c.first_k, in_v = blockIdx.x >= c.first_v;
  const ChainPart& part = c.parts[in_q ? kQ : in_v ? kV : kK];
  const Work w = find_work(c, part);
  const bool normed = kNorm != Norm::none && !in_v, by_token = kNorm == Norm::token && !in_v;
  if (!w.live && !by_token) return;  // the sum over a token needs every thread
  const bool live = kNorm != Norm::token || w.live;
  const auto has_head = [&](int i) { return live && (i == 0 || w.h + i * part.rows.value < part.heads); };
  const SpanShape span = in_v ? SpanShape{} : c.span;
  const bool rotates = live && w.lane < span.half, weighted = normed && part.weight;
  constexpr bool joined = joins_vectors<T, N>(kAdjacent);
  const uint2 vectors = lane_vectors<joined>(w.lane, part.lanes.value, span);
  constexpr unsigned vector_bytes = N * sizeof(T);
  const unsigned head_vectors = 2 * part.lanes.value;
  const Place in(part.in.data, head_offset(part.in, w.b, w.s, w.h), vectors, vector_bytes);

  // Every load goes out before any is used.
  wait_for_last_kernel();
  const int64_t position = live && p.positions.data ? __ldca(position_address(p, w.b, w.s)) : w.s;
  Piece<T, N> pieces[kHeads] = {};
  Place next = in;
#pragma unroll
  for (int i = 0; i < kHeads; ++i, next.advance(part.in_step))
    if (has_head(i)) next.load<joined>(pieces[i]);
  Weights<T, N> weights = {};
  if (kNorm == Norm::head && weighted) weights.load(part.weight, 0, vectors, c.float32_weights);
  const uint64_t slot = live && part.slots ? __ldca(part.slots + w.token) : 0;
  const float scale = part.scale ? __ldca(part.scale) : 1;
  constexpr int run = kAdjacent && !joined ? N / 2 : N;
  Factor<float> factors[N];
  float sign;
  if (rotates)
    sign = lane_factors<T, N, run, Table>(p, w.b, w.s, position, {w.lane * run, (span.half + w.lane) * run},
                                          factors);

  if (w.token + c.ahead < c.tokens) {
    Place later = in;
    later.advance(part.ahead + (w.s + c.ahead_s < c.seq.value ? 0 : part.wrap));
#pragma unroll
    for (int i = 0; i < kHeads; ++i, later.advance(part.in_step))
      if (has_head(i)) later.prefetch_share<vector_bytes>(w.lane);
    if (in_q && w.h == 0 && rotates) prefetch_token<T, N, Table>(p, c, w.token + c.ahead, w.lane);
  }

  float squares = 0;
  if (by_token) {
#pragma unroll
    for (int i = 0; i < kHeads; ++i) squares += sum_of_squares(unpacked<T, N>(pieces[i]));
    squares = warps_sums<1>({squares}, part.warps).at[0];
  }
  if (!live || (part.slots && slot >= c.capacity)) return;

  const uint2 place = part.slots ? c.page.divide(slot) : uint2{w.b, w.s};
  Place out(part.out.data, head_offset(part.out, place.x, place.y, w.h), vectors,
            part.scale ? N : vector_bytes);
  const bool changes = part.scale || (kNorm == Norm::none ? rotates : normed);
  if (!changes) {  // it keeps its bits
#pragma unroll
    for (int i = 0; i < kHeads; ++i, out.advance(part.out_step))
      if (has_head(i)) out.store<joined>(pieces[i]);
    return;
  }

  apply_sign(factors, sign);
  const Vector<float, 2 * N> gains = weights.plus(c.norm_offset, c.float32_weights);
  const float fp8_factor = part.scale ? fp8_gain(scale, c.multiplies) : 1;
#pragma unroll
  for (int i = 0; i < kHeads; ++i, out.advance(part.out_step)) {
    if (!has_head(i)) return;
    Vector<float, 2 * N> x = unpacked<T, N>(pieces[i]);
    if (normed) {
      if (kNorm == Norm::head) squares = row_sums<1>({sum_of_squares(x)}, w.lane, part.lanes.value).at[0];
      const float inverse_rms = inverse_root(squares * part.inverse_count + c.eps);
      const auto by_own_weights = [&](bool wide) {
        Weights<T, N> own = {};
        if (weighted) own.load(part.weight, (w.h + i * part.rows.value) * head_vectors, vectors, wide);
        normalise(x, inverse_rms, own.plus(c.norm_offset, wide));
      };
      if (kNorm == Norm::head)
        normalise(x, inverse_rms, gains);
      else if (c.float32_weights)  // with one path for both, registers would spill
        by_own_weights(true);
      else
        by_own_weights(false);
    }
    if (rotates) turn<kAdjacent>(x, factors);
    if (part.scale)
      out.store<joined>(quantised<N>(x, fp8_factor));
    else
      out.store<joined>(rounded<T, N>(x));
  }
}

}  // namespace rope
