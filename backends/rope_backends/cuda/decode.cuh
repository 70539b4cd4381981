// The chain of stages.cuh, or a plain rotation, for the few tokens of a decoding step.
//
// In a model, this kernel starts after a matrix product that has swept the caches. Its time is then a series
// of misses: for its code, its arguments, the position, and that position's row of the table. So:
// - a thread has one small piece of one head, and the grid gives it its token with no division;
// - the common steps have kernels with no other code, and with few arguments;
// - the position is asked for first, and the norm is found while the table's row is on its way. The compiler
//   readily undoes that order, so read the SASS after a change.
#pragma once

#include "overlap.cuh"
#include "stages.cuh"

namespace rope {

constexpr int kStepVector = 4;  // elements; with 8, half as many threads take longer
constexpr unsigned kStepThreads = 128;

// What a kernel has code for, besides a norm. The first two rotate whole heads by a table of positions.
enum class Stages { rotation, store, any };

// q, k or v.
struct StepPart {
  Heads in, out;
  const void* weight;
  unsigned first_block, heads;
};

struct Step {
  const int64_t* positions;
  unsigned position_batch, position_seq;
  const void *cos, *sin;
  unsigned row_bytes, table_rows;
  unsigned first_k, first_v;  // blocks
  SpanShape span;
  float sign;  // of the sines
  float eps, norm_offset, inverse_width;
  const int64_t* slots;
  Divisor page;
  unsigned capacity;
  StepPart parts[3];
};

// The further arguments of Stages::any.
struct AnyStep : Step {
  Rotation rotation;
  const float* scales[3];
  unsigned lanes[3];
  bool multiplies, float32_weights;
};

template <Stages kStages>
using StepFor = std::conditional_t<kStages == Stages::any, AnyStep, Step>;

// An entry of cos or sin. A position outside the table takes the first row.
template <typename Table>
__device__ const Table* table_entry(const Step& c, const void* table, uint64_t position, unsigned pair) {
  const char* column = static_cast<const char*>(table) + pair * unsigned(sizeof(Table));
  const unsigned row = position < c.table_rows ? position : 0;
  return reinterpret_cast<const Table*>(column + uint64_t(row) * c.row_bytes);
}

// The grid is (q's, k's and v's heads; seq; batch), and a block is (lanes, heads) of one of the three. Table
// is the type of aligned tables, or void for any other source of factors.
template <typename T, typename Table, bool kNorm, Stages kStages, bool kAdjacent>
__global__ void __launch_bounds__(kStepThreads, 1) decode(const __grid_constant__ StepFor<kStages> c) {
  constexpr int N = kStepVector, run = kAdjacent ? N / 2 : N, vector_bytes = N * sizeof(T);
  constexpr bool has_store = kStages != Stages::rotation, any = kStages == Stages::any;
  // threadIdx.z is 0. If the compiler saw one position for the block, it would wait for it at once.
  const unsigned b = blockIdx.z, s = blockIdx.y + threadIdx.z, lane = threadIdx.x;
  wait_for_last_kernel();
  const int64_t* position_at = c.positions + (b * c.position_batch + s * c.position_seq);
  const int64_t position = !any || c.positions ? __ldca(position_at) : s;

  const bool in_q = blockIdx.x < c.first_k, in_v = has_store && blockIdx.x >= c.first_v;
  const int which = in_q ? kQ : in_v ? kV : kK;
  const StepPart& part = c.parts[which];
  // Spare rows read the last head. To return here would hold back the position's load.
  const unsigned row = (blockIdx.x - part.first_block) * blockDim.y + threadIdx.y;
  const unsigned h = min(row, part.heads - 1);
  uint2 vectors = {lane, c.span.half + lane};
  bool live = true, rotates = !in_v, stored = has_store && !in_q, weighted = kNorm && !in_v;
  const float* scale_at = nullptr;
  bool float32_weights = false;
  if constexpr (any) {
    vectors = lane_vectors(lane, c.lanes[which], in_v ? SpanShape{} : c.span);
    live = lane < c.lanes[which];
    rotates &= lane < c.span.half;
    stored &= c.slots != nullptr;
    weighted &= live && part.weight;
    scale_at = c.scales[which];
    float32_weights = c.float32_weights;
  }

  Piece<T, N> piece = {};
  Weights<T, N> weights = {};
  if (live) Place(part.in.data, head_offset<unsigned>(part.in, b, s, h), vectors, vector_bytes).load(piece);
  if (weighted) weights.load(part.weight, 0, vectors, float32_weights);
  const uint64_t slot = stored ? __ldca(c.slots + (b * gridDim.y + s)) : 0;
  const float scale = scale_at ? __ldca(scale_at) : 1;

  Factor<float> factors[N];
  float sign;
  if constexpr (any) {
    const unsigned first_pairs[2] = {lane * run, (c.span.half + lane) * run};
    if (rotates) sign = lane_factors<T, N, run, Table>(c.rotation, b, s, position, first_pairs, factors);
  } else if (rotates) {
    load_factors<run>(table_entry<Table>(c, c.cos, position, lane * run),
                      table_entry<Table>(c, c.sin, position, lane * run), {0, c.span.half * run}, factors);
    sign = uint64_t(position) < c.table_rows ? c.sign : NAN;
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

  if (row >= part.heads || !live || (stored && slot >= c.capacity)) return;
  if (!scale_at)
    Place(part.out.data, out, vectors, vector_bytes).store(piece);
  else if constexpr (any)
    Place(part.out.data, out, vectors, N).store(quantised<N>(x, fp8_gain(scale, c.multiplies)));
}

}  // namespace rope
