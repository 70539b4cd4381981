// The chain of stages.cuh, or a plain rotation, with the least code: a thread has one piece of one head, the
// grid gives it its token with no division, and the common chains have kernels with no other stages.
//
// In a decoding step it starts after a matrix product that has swept the caches. Its time is then a series of
// misses: for the position, and for that position's row of the table. So:
// - the position is asked for first, and the norm is found while the row is on its way. The compiler readily
//   undoes that order, so read the SASS after a change;
// - the L2 cache is told to keep both, which saves the next layer's launch those misses.
//
// With many tokens, each thread prefetches what the same thread of a later token will read.
#pragma once

#include "overlap.cuh"
#include "stages.cuh"

namespace rope {

// The elements in a vector. For few tokens, twice the threads each do half as much.
constexpr int kFewTokens = 4, kManyTokens = 8;
constexpr unsigned kLeanThreads = 128;

// What a kernel has code for, besides a norm. All but the last rotate whole heads by a table. With fp8, the
// store may be left out.
enum class Stages { rotation, store, fp8, any };

// q, k or v.
struct LeanPart {
  Heads in, out;
  const void* weight;
  const float* scale;
  unsigned first_block, heads;
};

struct Lean {
  const int64_t* positions;
  unsigned position_batch, position_seq;
  const void *cos, *sin;
  unsigned row_bytes, table_rows;
  unsigned first_k, first_v;  // blocks
  SpanShape span;
  float sign;  // of the sines
  float eps, norm_offset, inverse_width;
  bool multiplies;
  const int64_t* slots;
  Divisor page;
  unsigned capacity;
  LeanPart parts[3];
  // For many tokens alone.
  unsigned batch, seq;
  unsigned ahead_b, ahead_s;  // to the token that is prefetched
  int64_t table_bytes;        // from one batch row's table to the next
  bool keeps_rows;            // there are few enough not to crowd the cache
};

// The further arguments of Stages::any.
struct AnyLean : Lean {
  Rotation rotation;
  unsigned lanes[3];
  bool float32_weights;
};

template <Stages kStages>
using LeanFor = std::conditional_t<kStages == Stages::any, AnyLean, Lean>;

__device__ inline const int64_t* position_address(const Lean& c, unsigned b, unsigned s) {
  return c.positions + (b * c.position_batch + s * c.position_seq);
}

// An entry of cos or sin. A position outside the table takes the first row.
template <typename Table>
__device__ const Table* table_entry(const Lean& c, const void* table, unsigned b, uint64_t position,
                                    unsigned pair) {
  const char* column = static_cast<const char*>(table) + b * c.table_bytes + pair * unsigned(sizeof(Table));
  const unsigned row = position < c.table_rows ? position : 0;
  return reinterpret_cast<const Table*>(column + uint64_t(row) * c.row_bytes);
}

// The same head of a later token. The first head of q asks for that token's slot and factors too.
template <typename T, typename Table>
__device__ void look_ahead(const Lean& c, int which, unsigned b, unsigned s, unsigned h, uint2 vectors) {
  constexpr unsigned vector_bytes = kManyTokens * sizeof(T);
  const bool wraps = s + c.ahead_s >= c.seq;
  b += c.ahead_b + wraps;
  s += c.ahead_s - (wraps ? c.seq : 0);
  if (b >= c.batch) return;
  const Heads& in = c.parts[which].in;
  Place(in.data, head_offset<unsigned>(in, b, s, h), vectors, vector_bytes)
      .prefetch_share<vector_bytes>(threadIdx.x);
  if (which != kQ || h > 0) return;
  if (c.slots) prefetch(c.slots + (b * c.seq + s));
  const int64_t position = c.positions ? __ldca(position_address(c, b, s)) : s;
  prefetch(table_entry<Table>(c, c.cos, b, position, threadIdx.x * kManyTokens));
  prefetch(table_entry<Table>(c, c.sin, b, position, threadIdx.x * kManyTokens));
}

// The grid is (q's, k's and v's heads; seq; batch), and a block is (lanes, heads, tokens) of one of the
// three. Table is the type of aligned tables, or void for any other source of factors.
template <typename T, int N, typename Table, bool kNorm, Stages kStages, bool kAdjacent>
__global__ void __launch_bounds__(kLeanThreads, N == kManyTokens ? 8 : 1)
    lean(const __grid_constant__ LeanFor<kStages> c) {
  constexpr int run = kAdjacent ? N / 2 : N, vector_bytes = N * sizeof(T);
  constexpr bool has_store = kStages >= Stages::store, has_fp8 = kStages >= Stages::fp8,
                 any = kStages == Stages::any, many = N == kManyTokens;
  // For few tokens threadIdx.z is 0. If the compiler saw one position for the block, it would wait for it at
  // once.
  const unsigned b = blockIdx.z, s = blockIdx.y * (many ? blockDim.z : 1) + threadIdx.z, lane = threadIdx.x;
  if (many && s >= c.seq) return;
  wait_for_last_kernel();
  const int64_t position = !(any || many) || c.positions ? __ldca(position_address(c, b, s)) : s;

  const bool in_q = blockIdx.x < c.first_k, in_v = has_store && blockIdx.x >= c.first_v;
  const int which = in_q ? kQ : in_v ? kV : kK;
  const LeanPart& part = c.parts[which];
  // For few tokens, spare rows read the last head. To return here would hold back the position's load.
  const unsigned row = (blockIdx.x - part.first_block) * blockDim.y + threadIdx.y;
  if (many && row >= part.heads) return;
  const unsigned h = many ? row : min(row, part.heads - 1);
  uint2 vectors = {lane, c.span.half + lane};
  bool live = true, rotates = !in_v, weighted = kNorm && !in_v;
  const bool stored = has_store && !in_q && (!has_fp8 || c.slots);
  const float* scale_at = has_fp8 ? part.scale : nullptr;
  bool float32_weights = false;
  if constexpr (any) {
    vectors = lane_vectors(lane, c.lanes[which], in_v ? SpanShape{} : c.span);
    live = lane < c.lanes[which];
    rotates &= lane < c.span.half;
    weighted &= live && part.weight;
    float32_weights = c.float32_weights;
  }

  Piece<T, N> piece = {};
  Weights<T, N> weights = {};
  if (live) Place(part.in.data, head_offset<unsigned>(part.in, b, s, h), vectors, vector_bytes).load(piece);
  if (weighted) weights.load(part.weight, 0, vectors, float32_weights);
  const int64_t* slot_at = c.slots + (b * (many ? c.seq : gridDim.y) + s);
  const uint64_t slot = stored ? __ldca(slot_at) : 0;
  const float scale = scale_at ? __ldca(scale_at) : 1;

  Factor<float> factors[N];
  float sign;
  const unsigned first_pairs[2] = {lane * run, (c.span.half + lane) * run};
  const unsigned table_b = any || many ? b : 0;  // a table by position has no batch
  if constexpr (std::is_void_v<Table>) {
    if (rotates) sign = lane_factors<T, N, run, void>(c.rotation, b, s, position, first_pairs, factors);
  } else if (rotates) {
    load_factors<run>(table_entry<Table>(c, c.cos, table_b, position, first_pairs[0]),
                      table_entry<Table>(c, c.sin, table_b, position, first_pairs[0]), {0, c.span.half * run},
                      factors);
    sign = uint64_t(position) < c.table_rows ? c.sign : NAN;
  }
  const auto keep = [&] {
    if constexpr (!std::is_void_v<Table>) {
      keep_in_cache(table_entry<Table>(c, c.cos, table_b, position, lane * N));
      keep_in_cache(table_entry<Table>(c, c.sin, table_b, position, lane * N));
      if (lane == 0 && (stored || c.positions)) keep_in_cache(stored ? slot_at : position_address(c, b, s));
    }
  };
  if constexpr (many) {
    look_ahead<T, Table>(c, which, b, s, h, vectors);
    if (c.keeps_rows && row == 0 && rotates) keep();
  }

  using Offset = std::conditional_t<has_store, uint64_t, unsigned>;
  const uint2 place = stored ? c.page.divide(slot) : uint2{b, s};
  const Offset out = head_offset<Offset>(part.out, place.x, place.y, h);
  Vector<float, 2 * N> x = unpacked<T, N>(piece);
  if (kNorm && !in_v) {
    const float mean = lane_sum(sum_of_squares(x), blockDim.x) * c.inverse_width;
    normalise(x, inverse_root(mean + c.eps), weights.plus(c.norm_offset, float32_weights));
  }
  if (rotates) {
    apply_sign(factors, sign);
    turn<kAdjacent>(x, factors);
  }
  if (rotates || (kNorm && !in_v)) piece = rounded<T, N>(x);  // all else keeps its bits

  if (row < part.heads && live && !(stored && slot >= c.capacity)) {
    if (!scale_at)
      Place(part.out.data, out, vectors, vector_bytes).store(piece);
    else
      Place(part.out.data, out, vectors, N).store(quantised<N>(x, fp8_gain(scale, c.multiplies)));
  }
  if (!many && row == 0 && rotates) keep();
}

}  // namespace rope
