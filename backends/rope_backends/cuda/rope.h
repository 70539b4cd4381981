// What the kernels take. No torch header is included here or in the .cu files, which keeps nvcc fast.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace rope {

enum class Dtype { f16, bf16, f32, f64 };

// [batch, seq, heads, channels], with strides in elements.
struct View {
  void* data;
  int64_t batch, seq, head, channel;
};

struct Rotation {
  // Either tables, whose `seq` stride steps through `table_rows` rows, by position or else by token index...
  View cos;
  const void *sin, *second_cos, *second_sin;  // with the strides of cos; the second two may be null
  int64_t table_rows;
  // ...or frequencies, [2, pairs]: 64-bit fractions of a turn, then the float64 rest of each.
  const int64_t* frequencies;
  View positions;  // int64, or null; `head` steps through the axes
  const int64_t* pair_axis;
  int64_t batch, seq, heads[2];
  int axes, head_dim, start, pairs;
  double magnitude;
  bool float32_tables, read_adjacent, write_adjacent, conjugate, in_place;
  bool overlaps_launch;  // the device has programmatic dependent launch: compute capability 9 and up
};

struct Problem : Rotation {
  View in[2], out[2];  // q, then k
};

constexpr int kSharedBytes = 48 * 1024;  // the rotated span must fit, as float32 or float64

cudaError_t rotate(const Problem& problem, Dtype dtype, cudaStream_t stream);

// flash-attention's old entry point: x1, x2, cos, sin, out1 and out2, broadcast to one shape.
constexpr int kMaxDims = 8;
struct Elementwise {
  void* data[6];
  int64_t strides[6][kMaxDims], sizes[kMaxDims], count;
  int dims;
  bool conjugate;
};

cudaError_t rotate_elementwise(const Elementwise& problem, Dtype dtype, cudaStream_t stream);

}  // namespace rope
