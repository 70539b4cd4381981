// How the kernels for a chain cut up a head. It is moved in vectors of N elements, by a row of threads that
// are its lanes. A lane's piece is two vectors.
#pragma once

#include <algorithm>
#include <climits>

#include "factors.cuh"
#include "overlap.cuh"

namespace rope {

template <typename T, int N>
using Piece = Vector<Words<N * sizeof(T)>, 2>;

// The rotated span, in vectors: where it starts in the head, and half of its length.
struct SpanShape {
  unsigned start, half;
};

// Which two vectors of its head a lane takes. The first lanes take one from each half of the span, and the
// others take two from outside it. Or they are kJoined: two neighbours, which are moved as one.
template <bool kJoined = false>
__device__ uint2 lane_vectors(unsigned lane, unsigned lanes, SpanShape span) {
  const auto outside = [&](unsigned n) { return n < span.start ? n : n + 2 * span.half; };
  const bool in_span = lane < span.half;
  if constexpr (kJoined) {
    const unsigned first = in_span ? span.start + 2 * lane : outside(2 * (lane - span.half));
    return {first, first + 1};
  } else {
    return {in_span ? span.start + lane : outside(lane - span.half),
            in_span ? span.start + span.half + lane : outside(lane + lanes - 2 * span.half)};
  }
}

// [batch, seq, heads, channels], with strides in vectors. In a cache, a page and a place in it stand for the
// first two.
struct Heads {
  void* data;
  unsigned batch, seq, head;
};

template <typename Offset = uint64_t>
__device__ Offset head_offset(const Heads& x, unsigned b, unsigned s, unsigned h) {
  return Offset(b) * x.batch + Offset(s) * x.seq + Offset(h) * x.head;
}

// Where a lane's piece lies.
struct Place {
  char *first, *second;

  template <typename Offset>
  __device__ Place(const void* data, Offset head, uint2 vectors, unsigned vector_bytes)
      : first(static_cast<char*>(const_cast<void*>(data)) + uint64_t(head + vectors.x) * vector_bytes),
        second(static_cast<char*>(const_cast<void*>(data)) + uint64_t(head + vectors.y) * vector_bytes) {}

  __device__ void advance(int64_t bytes) { first += bytes, second += bytes; }

  template <bool kJoined = false, typename Raw>
  __device__ void load(Vector<Raw, 2>& piece) const {
    if constexpr (kJoined) {
      const auto both = *reinterpret_cast<const Words<2 * sizeof(Raw)>*>(first);
      piece = bit_cast<Vector<Raw, 2>>(both);
    } else {
      piece = {*reinterpret_cast<const Raw*>(first), *reinterpret_cast<const Raw*>(second)};
    }
  }

  template <bool kJoined = false, typename Raw>
  __device__ void store(const Vector<Raw, 2>& piece) const {
    if constexpr (kJoined) {
      *reinterpret_cast<Words<2 * sizeof(Raw)>*>(first) = bit_cast<Words<2 * sizeof(Raw)>>(piece);
    } else {
      *reinterpret_cast<Raw*>(first) = piece.at[0];
      *reinterpret_cast<Raw*>(second) = piece.at[1];
    }
  }

  // Between them, a row's lanes ask for each 32 bytes of their head about once.
  template <unsigned kVectorBytes>
  __device__ void prefetch_share(unsigned lane) const {
    constexpr unsigned every = kVectorBytes < 16 ? 2 : 1;
    if (lane % every == 0) prefetch(lane / every % 2 ? second : first);
  }
};

// On the host, where n is N.

inline Heads in_vectors(const View& x, int n) {
  return {x.data, unsigned(x.batch / n), unsigned(x.seq / n), unsigned(x.head / n)};
}

inline SpanShape span_shape(const Problem& p, int n) {
  return {unsigned(p.start / n), unsigned(p.pairs / n)};
}

inline Divisor page_divisor(const Problem& p) { return Divisor(std::max<int64_t>(p.page, 1)); }

// How far ahead the kernels prefetch: about what all running blocks read, and little of the L2 cache.
constexpr int64_t kBytesAhead = 5 << 20;

// The channels of a head that must be moved.
inline int moved_channels(const Problem& p, int part) {
  if (!p.heads[part]) return 0;
  if (part == kV) return p.v_dim;
  return p.in_place[part] && p.norm == Norm::none ? 2 * p.pairs : p.head_dim;
}

inline unsigned tokens_ahead(const Problem& p, int element_bytes) {
  int64_t channels = 0;
  for (int part : {kQ, kK, kV}) channels += p.heads[part] * moved_channels(p, part);
  return ceil_div(kBytesAhead, channels * element_bytes);
}

// Absent weights are read as zeros, to which this is added.
inline float weight_offset(const Problem& p) { return p.weights[kQ] || p.weights[kK] ? p.norm_offset : 1; }

// Whether every head can be cut into aligned pieces, and all counts and strides fit in 32 bits.
inline bool fits_pieces(const Problem& p, int element_bytes, int n, bool joined = false) {
  const int moved = joined ? 2 * n : n;  // elements at once
  int64_t strides = 0;
  for (int part : {kQ, kK, kV}) {
    const View &in = p.in[part], &out = p.out[part];
    const int out_bytes = p.scales[part] ? 1 : element_bytes;
    if (in.data && (in.channel != 1 || !is_aligned(in.data, moved * element_bytes))) return false;
    if (out.data && (out.channel != 1 || !is_aligned(out.data, moved * out_bytes))) return false;
    if (moved_channels(p, part) % (2 * n) || !is_aligned(p.weights[part], n * element_bytes)) return false;
    strides |= in.batch | in.seq | in.head | out.batch | out.seq | out.head;
  }
  const bool fits_32_bits = strides / n <= UINT_MAX && (p.capacity | head_count(p)) <= INT_MAX;
  return (strides | p.start) % moved == 0 && p.pairs % n == 0 && fits_32_bits && has_lane_factors(p) &&
         p.read_adjacent == p.write_adjacent;
}

}  // namespace rope
