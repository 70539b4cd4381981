// What the kernels take. No torch header is included here or in the .cu files, which keeps nvcc fast.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <optional>

namespace rope {

enum class Dtype { f16, bf16, f32, f64 };

// [batch, seq, heads, channels], with strides in elements.
struct View {
  void* data;
  int64_t batch, seq, head, channel;
};

struct Rotation {
  // What a decoding step needs comes first, as each further 64 bytes of arguments can cost it a cache miss.
  View positions;  // int64, or null; `head` steps through the axes
  bool float32_tables, read_adjacent, write_adjacent, conjugate;
  // Either tables, whose `seq` stride steps through `table_rows` rows, by position or else by token index...
  View cos;
  int64_t table_rows;
  const void *sin, *second_cos, *second_sin;  // with the strides of cos; the second two may be null
  // ...or frequencies, [2, pairs]: 64-bit fractions of a turn, then the float64 rest of each.
  const int64_t* frequencies;
  const int64_t* pair_axis;
  int axes, head_dim, start, pairs;
  double magnitude;
  bool overlaps_launch;  // the device has programmatic dependent launch: compute capability 9 and up
};

enum class Norm { none, head, token };
constexpr int kQ = 0, kK = 1, kV = 2;

// A plain rotation leaves the fields of the other stages at zero.
struct Problem : Rotation {
  int64_t batch, seq, heads[3];
  View in[3], out[3];  // with `slots`, those of k and v are caches of [pages, page, heads, channels]
  bool in_place[3];
  Norm norm;
  const void* weights[3];
  bool float32_weights;
  double eps, norm_offset;
  const float* scales[3];  // a result that has one is fp8
  bool multiplies;
  const int64_t* slots;
  int64_t page, capacity;  // the slots in a page, and in the cache
  int v_dim;
};

// The backward pass of a norm and rotation. `in` has the forward pass's inputs, and `out` takes their
// gradients.
struct Backward : Problem {
  View gradients[2];          // of the forward pass's results
  void* weight_gradients[2];  // null where they are not wanted
};

// Gives so many bytes on the device, for the work that is about to be launched.
using Scratch = std::function<void*(size_t)>;

constexpr int kSharedBytes = 48 * 1024;  // the rotated span must fit, as float32 or float64

// Chooses among the kernels.
cudaError_t rotate(const Problem& problem, Dtype dtype, cudaStream_t stream);
// These two give nothing for a layout that they do not take.
std::optional<cudaError_t> launch_lean(Problem problem, Dtype dtype, cudaStream_t stream);
std::optional<cudaError_t> launch_fused(const Problem& problem, Dtype dtype, cudaStream_t stream);
cudaError_t launch_general(const Problem& problem, Dtype dtype, cudaStream_t stream);

cudaError_t rotate_backward(const Backward& problem, Dtype dtype, const Scratch& scratch,
                            cudaStream_t stream);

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
