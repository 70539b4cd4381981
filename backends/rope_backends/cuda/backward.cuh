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
#include "queue.cuh"
#include "stages.cuh"

namespace rope {

constexpr unsigned kMostBackwardThreads = 640;

// [blocks, count], in the type of the arithmetic. `data` is null if dweight is not wanted.
struct Shares {
  void* data;
  unsigned blocks;
  int64_t count;
};

// q or k. Its blocks take a few tokens in each step, with a row of threads for each head, so a thread keeps
// its head and its weights. With a norm over the token, idle rows fill up the token's last warp, and a block
// has whole tokens.
struct BackwardPart {
  Heads x, gradient, dx;
  const void* weight;
  Shares shares;
  Divisor rows, warps;  // of a token
  unsigned heads, tokens_a_step, steps;
  float inverse_count;  // of the elements that share a norm
};

struct BackwardChain {
  // Tokens are counted in the order of memory. `inner` is seq; or batch, if tokens lie before batch rows.
  Divisor inner, lanes;
  bool seq_first;
  unsigned tokens, rows_a_warp, rows_a_block;
  SpanShape span;
  float eps, norm_offset;
  bool float32_weights;
  BackwardPart parts[2];
};

// The token that a thread takes in one step.
struct Token {
  unsigned b, s;
  bool live;
};

// What a thread queues for one step. With void for Table, it finds its factors only when it needs them.
template <typename T, int N, typename Table>
struct Inputs {
  Piece<T, N> x, gradient;
  Vector<Table, N> cos, sin;
};

template <typename T, int N>
struct Inputs<T, N, void> {
  Piece<T, N> x, gradient;
};

// Queued factors take more instructions. That pays where a barrier would make all warps wait for them at
// once.
template <typename T, int N, typename Table, Norm kNorm>
using QueuedInputs = Inputs<T, N, std::conditional_t<kNorm == Norm::token, Table, void>>;

// Adds up the threads' sums for each weight, in the order of their rows.
template <int N>
__device__ void store_share(const Vector<float, 2 * N>& sums, bool has_row, unsigned row, uint2 vectors,
                            const BackwardChain& c, unsigned rows_a_round, const Shares& shares,
                            unsigned block) {
  float* by_row = shared_memory<float>();
  const unsigned width = 2 * N * c.lanes.value;
  __syncthreads();  // until then, the memory holds other threads' pieces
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
  const uint2 in_warp = c.lanes.divide(threadIdx.x % kWarp);
  const unsigned row = threadIdx.x / kWarp * c.rows_a_warp + in_warp.x, lane = in_warp.y;
  const uint2 in_step = part.rows.divide(block * c.rows_a_block + row);
  const unsigned first_token = in_step.x, h = in_step.y;
  const bool has_row = in_warp.x < c.rows_a_warp, rotates = lane < c.span.half;
  const bool has_head = has_row && h < part.heads && first_token < part.tokens_a_step;
  const uint2 vectors = lane_vectors(lane, c.lanes.value, c.span);

  const auto token_at = [&](unsigned step) {
    const unsigned token = first_token + step * part.tokens_a_step;
    const auto [outer, inner] = c.inner.divide(token);
    return Token{c.seq_first ? inner : outer, c.seq_first ? outer : inner, has_head && token < c.tokens};
  };
  const auto place = [&](const Heads& x, const Token& t) {
    return Place(x.data, head_offset(x, t.b, t.s, h), vectors, vector_bytes);
  };
  const auto position_of = [&](const Token& t) -> int64_t {
    return t.live && p.positions.data ? __ldca(position_address(p, t.b, t.s)) : t.s;
  };
  const unsigned first_pairs[2] = {lane * run, (c.span.half + lane) * run};
  using Entry = QueuedInputs<T, N, Table, kNorm>;
  constexpr bool queues_factors = !std::is_same_v<Entry, Inputs<T, N, void>>;
  Queue<Entry> queue;
  const auto ask_for = [&](const Token& t, uint64_t position) {
    const auto fill = [&](unsigned offset, const Place& piece) {
      queue.template fill<vector_bytes>(offset, piece.first);
      queue.template fill<vector_bytes>(offset + vector_bytes, piece.second);
    };
    if (t.live) {
      fill(offsetof(Entry, x), place(part.x, t));
      fill(offsetof(Entry, gradient), place(part.gradient, t));
    }
    if constexpr (!std::is_void_v<Table>) {
      if (t.live && rotates && (queues_factors || h == 0) && position < p.table_rows) {
        const int64_t table_row = t.b * p.cos.batch + uint64_t(unsigned(position)) * unsigned(p.cos.seq);
#pragma unroll
        for (unsigned i = 0; i < N / run; ++i) {
          const Table* cos = static_cast<const Table*>(p.cos.data) + (table_row + first_pairs[i]);
          const Table* sin = static_cast<const Table*>(p.sin) + (table_row + first_pairs[i]);
          if constexpr (queues_factors) {
            constexpr unsigned run_bytes = run * sizeof(Table);
            queue.template fill<run_bytes>(offsetof(Entry, cos) + i * run_bytes, cos);
            queue.template fill<run_bytes>(offsetof(Entry, sin) + i * run_bytes, sin);
          } else {
            prefetch(cos);
            prefetch(sin);
          }
        }
      }
    }
    queue.push();
  };

  wait_for_last_kernel();
  // A step asks for the next one's inputs, and for the position of the one after that.
  Token next = token_at(0);
  int64_t next_position = position_of(next), second_position = position_of(token_at(1));
  ask_for(next, next_position);
  Weights<T, N> weights = {};
  if (has_head && part.weight)
    weights.load(part.weight, by_token ? h * 2 * c.lanes.value : 0, vectors, c.float32_weights);
  const Vector<float, 2 * N> gains = weights.plus(c.norm_offset, c.float32_weights);
  Vector<float, 2 * N> sums = {};
  for (unsigned step = 0; step < part.steps; ++step) {
    const Token t = next;
    const int64_t position = next_position;
    next = token_at(step + 1);
    next_position = second_position;
    second_position = position_of(token_at(step + 2));
    ask_for(next, next_position);
    const Entry entry = queue.pop();

    Vector<float, 2 * N> x = unpacked<T, N>(entry.x), g = unpacked<T, N>(entry.gradient);
    if (t.live && rotates) {
      Factor<float> factors[N];
      float sign = p.conjugate ? -1 : 1;
      if constexpr (queues_factors) {
#pragma unroll
        for (int j = 0; j < N; ++j) factors[j] = {widened(entry.cos, j), widened(entry.sin, j)};
        if (uint64_t(position) >= p.table_rows) sign = NAN;
      } else {
        sign = lane_factors<T, N, run, Table>(p, t.b, t.s, position, first_pairs, factors);
      }
      apply_sign(factors, -sign);
      turn<kAdjacent>(g, factors);
    }
    Vector<float, 2> totals = {sum_of_squares(x), 0};
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) totals.at[1] += g.at[i] * gains.at[i] * x.at[i];
    if (by_token)
      totals = warps_sums(t.live ? totals : Vector<float, 2>{}, part.warps, step % 2);
    else
      totals = row_sums(totals, lane, c.lanes.value);
    if (!t.live) continue;

    const float r = inverse_root(totals.at[0] * part.inverse_count + c.eps);
    const float mean = totals.at[1] * part.inverse_count * r;
    Vector<float, 2 * N> dx;
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      const float normed = x.at[i] * r;
      sums.at[i] += g.at[i] * normed;
      dx.at[i] = (g.at[i] * gains.at[i] - normed * mean) * r;
    }
    place(part.dx, t).store(rounded<T, N>(dx));
  }
  if (part.shares.data)
    store_share<N>(sums, has_row, row, vectors, c, by_token ? part.rows.value : 1, part.shares, block);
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

constexpr unsigned kAddingThreads = 256, kSharesAtOnce = 16;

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
  for (unsigned first = threadIdx.y; weight < shares.count && first < shares.blocks;
       first += kSharesAtOnce * blockDim.y) {
    R own[kSharesAtOnce];
#pragma unroll
    for (unsigned i = 0, block = first; i < kSharesAtOnce; ++i, block += blockDim.y)
      own[i] = block < shares.blocks ? static_cast<const R*>(shares.data)[block * shares.count + weight] : 0;
    for (const R share : own) sum += share;
  }
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) by_thread[thread] = sum;
    __syncthreads();
    if (threadIdx.y < half) sum += by_thread[thread + half * blockDim.x];
  }
  if (threadIdx.y == 0 && weight < shares.count)
    static_cast<Weight*>(totals.results[blockIdx.y])[weight] = Weight(sum);
}

}  // namespace rope
