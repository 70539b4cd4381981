// A plain rotation of heads that cannot be cut into vectors of 16 bytes, though a token's heads together can.
// A block moves whole tokens to shared memory and back in such words, and makes the narrow accesses there.
// Hopper's bulk copies are slower for this.
#pragma once

#include "fast.cuh"
#include "pieces.cuh"
#include "queue.cuh"

namespace rope {

constexpr int kWordBytes = sizeof(uint4);
constexpr unsigned kStagedThreads = 160, kStagedThreadBytes = 64;  // what a block and a thread aim for

struct Staged {
  Heads in[2], out[2];      // with strides in words
  unsigned q_words, words;  // of one token
  Divisor seq;
  unsigned tokens;
  unsigned heads, length;  // of q and k together, and the vectors in each
  SpanShape span;
};

// A block is (lanes, rows, tokens). A lane has N pairs, and row r takes the heads r, r + rows and so on.
template <typename T, int N, bool kAdjacent>
__global__ void staged(const __grid_constant__ Rotation p, const __grid_constant__ Staged c) {
  const unsigned token = blockIdx.x * blockDim.z + threadIdx.z, lane = threadIdx.x;
  const uint2 place = c.seq.divide(token);
  const unsigned b = place.x, s = place.y;
  const bool live = token < c.tokens;  // the others stay for the barriers
  const unsigned first_word = threadIdx.y * blockDim.x + lane, step = blockDim.x * blockDim.y;
  const auto word = [&](const Heads(&x)[2], unsigned i) {
    uint4* q = static_cast<uint4*>(x[kQ].data) + head_offset(x[kQ], b, s, 0);
    uint4* k = static_cast<uint4*>(x[kK].data) + head_offset(x[kK], b, s, 0);
    return i < c.q_words ? q + i : k + (i - c.q_words);
  };
  uint4* words = shared_memory<uint4>() + threadIdx.z * c.words;

  wait_for_last_kernel();
  Factor<Real<T>> factors[N];
  if (live) {
    const int64_t position = p.positions.data ? __ldca(position_address(p, b, s)) : s;
    for (unsigned i = first_word; i < c.words; i += step)
      __pipeline_memcpy_async(words + i, word(c.in, i), kWordBytes);
    __pipeline_commit();
    apply_sign(factors, lane_factors<T, N, N, void>(p, b, s, position, {lane * N, 0}, factors));
    __pipeline_wait_prior(0);
  }
  __syncthreads();

  const uint2 vectors = lane_vectors<kAdjacent>(lane, blockDim.x, c.span);
  for (unsigned h = threadIdx.y; live && h < c.heads; h += blockDim.y) {
    auto* head = reinterpret_cast<Words<N * sizeof(T)>*>(words) + h * c.length;
    const Piece<T, N> piece = {head[vectors.x], head[vectors.y]};
    const Piece<T, N> result = rotated<T, N, kAdjacent, kAdjacent>(piece, factors);
    head[vectors.x] = result.at[0];
    head[vectors.y] = result.at[1];
  }
  __syncthreads();
  for (unsigned i = first_word; live && i < c.words; i += step) *word(c.out, i) = words[i];
}

// Whether each token's heads are one run of whole, aligned words. `word` counts elements.
inline bool has_whole_words(const View& x, int64_t heads, int head_dim, int word) {
  if (!heads) return true;
  const bool dense = heads == 1 || x.head == head_dim;
  return dense && is_aligned(x.data, kWordBytes) && (x.batch | x.seq | heads * head_dim) % word == 0;
}

// The narrower the vectors, the sooner the two barriers pay. The limits were measured on Hopper.
inline bool staging_pays(int vector_bytes, int64_t token_bytes, int64_t tokens) {
  const int64_t fewest_bytes = vector_bytes == 2 ? 2 << 20 : vector_bytes == 4 ? 8 << 20 : 32 << 20;
  return token_bytes >= 256 * vector_bytes && token_bytes <= 24 << 10 && tokens * token_bytes >= fewest_bytes;
}

// Takes a problem that fits the fast kernel with the same N. Gives nothing where that one must serve.
template <typename T, int N>
std::optional<cudaError_t> launch_staged(const Problem& p, cudaStream_t stream) {
  constexpr int word = kWordBytes / sizeof(T);
  const int64_t tokens = p.batch * p.seq, heads = p.heads[kQ] + p.heads[kK];
  const int64_t token_bytes = heads * p.head_dim * sizeof(T);
  if (!staging_pays(N * sizeof(T), token_bytes, tokens)) return std::nullopt;
  // In place, the channels outside the span must not be written.
  if (p.in_place[kQ] && 2 * p.pairs < p.head_dim) return std::nullopt;
  if (!p.pairs || p.read_adjacent != p.write_adjacent) return std::nullopt;

  Staged c;
  for (int part : {kQ, kK}) {
    for (const View& x : {p.in[part], p.out[part]})
      if (!has_whole_words(x, p.heads[part], p.head_dim, word)) return std::nullopt;
    c.in[part] = in_vectors(p.in[part], word);
    c.out[part] = in_vectors(p.out[part], word);
  }
  c.q_words = p.heads[kQ] * p.head_dim / word;
  c.words = token_bytes / kWordBytes;
  c.seq = Divisor(p.seq);
  c.tokens = tokens;
  c.heads = heads;
  c.length = p.head_dim / N;
  c.span = span_shape(p, N);

  dim3 block(p.pairs / N);
  block.y = ceil_div(token_bytes, kStagedThreadBytes * block.x);
  block.z = std::max(1u, kStagedThreads / (block.x * block.y));
  const Shape shape{ceil_div(tokens, block.z), block, size_t(block.z * token_bytes)};
  const auto kernel = p.read_adjacent ? staged<T, N, true> : staged<T, N, false>;
  return launch_early(kernel, shape, stream, p.overlaps_launch, p, c);
}

}  // namespace rope
