// The backward pass of a norm and rotation. For each head x of q and k, and the gradient of its result:
//
//   g = that gradient, rotated back
//   r = 1 / sqrt(mean(x²) + eps)          the means are over the head, or over the token
//   z = g · (weight + offset)
//   dx = r · (z − r·x · mean(z · r·x))
//   dweight = the sum of g · r·x over all tokens, and over the heads that share the weight
//
// Each block keeps its own share of dweight, and a second kernel adds up the shares in a fixed order. So the
// result has the same bits on every run.
#pragma once

#include "overlap.cuh"
#include "stages.cuh"

namespace rope {

constexpr unsigned kMostBackwardThreads = 640;

// [blocks, count], in the type of the arithmetic. `data` is null if dweight is not wanted.
struct Shares {
  void* data;
  unsigned blocks;
  int64_t count;
};

// q or k. Its rows are its heads, token by token. With a norm over the token, idle rows fill up the token's
// last warp, and a block has whole tokens; so a thread meets the same weights in every step.
struct BackwardPart {
  Heads x, gradient, dx;
  const void* weight;
  Shares shares;
  Divisor rows, warps;  // of a token
  unsigned heads, all_rows;
  unsigned jump, stride, steps;
  float inverse_count;  // of the elements that share a norm
};

struct BackwardChain {
  Divisor seq, lanes;
  unsigned rows_a_warp, rows_a_block;
  SpanShape span;
  float eps, norm_offset;
  bool float32_weights, looks_ahead;
  BackwardPart parts[2];
};

// Adds up the threads' sums for each weight, in the order of their rows.
template <int N>
__device__ void store_share(const Vector<float, 2 * N>& sums, bool has_row, unsigned row, uint2 vectors,
                            const BackwardChain& c, unsigned rows_a_round, const Shares& shares,
                            unsigned block) {
  extern __shared__ float by_row[];
  const unsigned width = 2 * N * c.lanes.value;
  if (has_row) {
#pragma unroll
    for (int i = 0; i < 2 * N; ++i)
      by_row[row * width + (i < N ? vectors.x : vectors.y) * N + i % N] = sums.at[i];
  }
  __syncthreads();
  for (unsigned weight = threadIdx.x; weight < shares.count; weight += blockDim.x) {
    float share = 0;
    for (unsigned i = weight; i < c.rows_a_block * width; i += rows_a_round * width) share += by_row[i];
    static_cast<float*>(shares.data)[block * shares.count + weight] = share;
  }
}

// In each step a thread takes one piece of a head, and a warp as many whole heads as fit. The first blocks
// take q, and the others k. Table is the type of aligned tables, or void for any other source of factors.
template <typename T, int N, typename Table, Norm kNorm, bool kAdjacent>
__global__ void __maxnreg__(kNorm == Norm::token ? 96 : 128)
    backward(const __grid_constant__ Rotation p, const __grid_constant__ BackwardChain c) {
  constexpr bool by_token = kNorm == Norm::token;
  constexpr unsigned vector_bytes = N * sizeof(T), run = kAdjacent ? N / 2 : N;
  const bool in_k = blockIdx.x >= c.parts[kQ].shares.blocks;
  const BackwardPart& part = c.parts[in_k];
  const unsigned block = in_k ? blockIdx.x - c.parts[kQ].shares.blocks : blockIdx.x;
  const auto [row_in_warp, lane] = c.lanes.divide(threadIdx.x % kWarp);
  const unsigned row_in_block = threadIdx.x / kWarp * c.rows_a_warp + row_in_warp;
  const unsigned weight_head = by_token ? part.rows.divide(row_in_block).y : 0;
  const bool has_row = row_in_warp < c.rows_a_warp && weight_head < part.heads, rotates = lane < c.span.half;
  const uint2 vectors = lane_vectors(lane, c.lanes.value, c.span);

  wait_for_last_kernel();
  Weights<T, N> weights = {};
  if (has_row && part.weight)
    weights.load(part.weight, weight_head * 2 * c.lanes.value, vectors, c.float32_weights);
  const Vector<float, 2 * N> gains = weights.plus(c.norm_offset, c.float32_weights);
  Vector<float, 2 * N> sums = {};
  unsigned row = block * part.jump + row_in_block;
  for (unsigned step = 0; step < part.steps; ++step, row += part.stride) {
    const auto [token, h] = part.rows.divide(row);
    const auto [b, s] = c.seq.divide(token);
    const bool live = has_row && row < part.all_rows;
    Piece<T, N> x_piece = {}, gradient_piece = {};
    Factor<float> factors[N];
    float sign;
    if (live) {
      const int64_t position = p.positions.data ? __ldca(position_address(p, b, s)) : s;
      Place(part.x.data, head_offset(part.x, b, s, h), vectors, vector_bytes).load(x_piece);
      Place(part.gradient.data, head_offset(part.gradient, b, s, h), vectors, vector_bytes)
          .load(gradient_piece);
      if (rotates)
        sign = lane_factors<T, N, run, Table>(p, b, s, position, {lane * run, (c.span.half + lane) * run},
                                              factors);
    }
    if (c.looks_ahead && has_row && step + 1 < part.steps && row + part.stride < part.all_rows) {
      const auto [next_token, next_h] = part.rows.divide(row + part.stride);
      const auto [next_b, next_s] = c.seq.divide(next_token);
      // Two neighbouring lanes share the sectors of their vectors, so each asks for one.
      const uint2 own = {lane % 2 ? vectors.y : vectors.x};
      prefetch(Place(part.x.data, head_offset(part.x, next_b, next_s, next_h), own, vector_bytes).first);
      prefetch(
          Place(part.gradient.data, head_offset(part.gradient, next_b, next_s, next_h), own, vector_bytes)
              .first);
    }

    Vector<float, 2 * N> x = unpacked<T, N>(x_piece), g = unpacked<T, N>(gradient_piece);
    if (live && rotates) {
      apply_sign(factors, -sign);
      turn<kAdjacent>(g, factors);
    }
    Vector<float, 2> totals = {sum_of_squares(x), 0};
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) totals.at[1] += g.at[i] * gains.at[i] * x.at[i];
    if (by_token)
      totals = warps_sum(totals, part.warps, step % 2);
    else
      for (float& total : totals.at) total = row_sum(total, lane, c.lanes.value);
    if (!live) continue;

    const float r = inverse_root(totals.at[0] * part.inverse_count + c.eps);
    const float mean = totals.at[1] * part.inverse_count * r;
    Vector<float, 2 * N> dx;
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      const float normed = x.at[i] * r;
      sums.at[i] += g.at[i] * normed;
      dx.at[i] = (g.at[i] * gains.at[i] - normed * mean) * r;
    }
    Place(part.dx.data, head_offset(part.dx, b, s, h), vectors, vector_bytes).store(rounded<T, N>(dx));
  }
  if (part.shares.data)
    store_share<N>(sums, has_row, row_in_block, vectors, c, by_token ? part.rows.value : 1, part.shares,
                   block);
}

// The same for any call, slowly. A block is one warp, and takes one head or token at a time.
template <typename T, typename R = Real<T>>
__global__ void general_backward(const __grid_constant__ Backward p, int part, Shares shares) {
  const int64_t heads = p.norm == Norm::token ? p.heads[part] : 1, groups_a_token = p.heads[part] / heads;
  R* share = shares.data ? static_cast<R*>(shares.data) + blockIdx.x * shares.count : nullptr;
  for (int64_t n = threadIdx.x; share && n < shares.count; n += kWarp) share[n] = 0;

  for (int64_t group = blockIdx.x; group < p.batch * p.seq * groups_a_token; group += gridDim.x) {
    const int64_t token = group / groups_a_token, b = token / p.seq, s = token % p.seq;
    // n counts the elements that share the norm.
    const auto head_of = [&](int64_t n) { return group % groups_a_token + n / p.head_dim; };
    const auto at = [&](const View& x, int64_t h, int channel) -> T& {
      return static_cast<T*>(x.data)[b * x.batch + s * x.seq + h * x.head + channel * x.channel];
    };
    const auto input = [&](int64_t n) { return R(at(p.in[part], head_of(n), n % p.head_dim)); };
    const auto rotated_back = [&](int64_t n) {
      const int64_t h = head_of(n);
      const auto given = [&](int i) { return R(at(p.gradients[part], h, p.start + i)); };
      const int i = n % p.head_dim - p.start;
      if (i < 0 || i >= 2 * p.pairs) return given(i);
      const int j = p.read_adjacent ? i / 2 : i % p.pairs;
      const R first = given(p.write_adjacent ? 2 * j : j),
              second = given(p.write_adjacent ? 2 * j + 1 : p.pairs + j);
      const Factor<R> f = any_factor<T>(p, b, s, h, j),
                      g = p.second_cos ? any_factor<T>(p, b, s, h, j, true) : f;
      const R sign = p.conjugate ? -1 : 1;
      const bool is_first = p.read_adjacent ? i % 2 == 0 : i < p.pairs;
      return is_first ? first * f.c + second * (sign * g.s) : second * g.c - first * (sign * f.s);
    };

    R squares = 0, products = 0;
    for (int64_t n = threadIdx.x; n < shares.count; n += kWarp) {
      const R x = input(n);
      squares += x * x;
      products += rotated_back(n) * any_gain<T>(p, part, n) * x;
    }
    const R r = rsqrt(lane_sum(squares, kWarp) / shares.count + R(p.eps));
    const R mean = lane_sum(products, kWarp) / shares.count * r;
    for (int64_t n = threadIdx.x; n < shares.count; n += kWarp) {
      const R normed = input(n) * r, g = rotated_back(n);
      if (share) share[n] += g * normed;
      at(p.out[part], head_of(n), n % p.head_dim) = T((g * any_gain<T>(p, part, n) - normed * mean) * r);
    }
  }
}

constexpr unsigned kAddingThreads = 1024;

struct Totals {
  Shares shares[2];
  void* results[2];
};

// The grid is (runs of weights; q and k). A block is (weights, shares), and each size is a power of two.
template <typename R, typename Weight>
__global__ void __launch_bounds__(kAddingThreads) add_up_shares(const __grid_constant__ Totals totals) {
  __shared__ R by_thread[kAddingThreads];
  const Shares& shares = totals.shares[blockIdx.y];
  const int64_t weight = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  wait_for_last_kernel();
  R sum = 0;
#pragma unroll 8
  for (unsigned block = threadIdx.y; weight < shares.count && block < shares.blocks; block += blockDim.y)
    sum += static_cast<const R*>(shares.data)[block * shares.count + weight];
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) by_thread[thread] = sum;
    __syncthreads();
    if (threadIdx.y < half) sum += by_thread[thread + half * blockDim.x];
  }
  if (threadIdx.y == 0 && weight < shares.count)
    static_cast<Weight*>(totals.results[blockIdx.y])[weight] = Weight(sum);
}

}  // namespace rope
