// What ck_tile's host reference needs of the rest of ck_tile, and the functions that ck_tile.py calls.

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <array>
#include <cstddef>
#include <cstdint>

struct View {
  void* data;
  int64_t sizes[5], strides[5];
};

#define CK_TILE_HOST inline

namespace ck_tile {

using index_t = int32_t;

template <typename To, typename From>
To type_convert(From value) {
  return static_cast<To>(value);
}

// One batch row of a view, in the caller's own memory.
template <typename T>
class HostTensor {
 public:
  using Index = std::array<size_t, 3>;

  HostTensor(const View& view, int64_t row, size_t rank)
      : data_(static_cast<T*>(view.data) + row * view.strides[0]),
        sizes_(view.sizes + 1),
        strides_(view.strides + 1),
        rank_(rank) {}

  size_t get_num_of_dimension() const { return rank_; }
  size_t get_length(size_t axis) const { return sizes_[axis]; }

  T& operator()(size_t i, size_t j) const { return data_[i * strides_[0] + j * strides_[1]]; }
  T& operator()(size_t i, size_t j, size_t k) const { return (&(*this)(i, j))[k * strides_[2]]; }
  T& operator()(const Index& at) const { return (*this)(at[0], at[1], at[2]); }

  template <typename Visit>
  void ForEach(Visit&& visit) {
    for (size_t i = 0; i < get_length(0); i++)
      for (size_t j = 0; j < get_length(1); j++)
        for (size_t k = 0; k < get_length(2); k++) visit(*this, Index{i, j, k});
  }

 private:
  T* data_;
  const int64_t *sizes_, *strides_;
  size_t rank_;
};

}  // namespace ck_tile

#include "original"

// x and out are [batch, heads, seq, head_dim], and the tables [batch, rows, pairs].
template <typename T, typename Compute>
void rotate(const View& x, const View& cos, const View& sin, const View& out, bool adjacent, bool one_row) {
  using Tensor = ck_tile::HostTensor<T>;
  for (int64_t row = 0; row < x.sizes[0]; row++) {
    Tensor result(out, row, 3);
    ck_tile::reference_batched_rotary_position_embedding<T, Compute>(
        Tensor(x, row, 3), Tensor(cos, row, 2), Tensor(sin, row, 2), adjacent, result, one_row);
  }
}

#define EXPORT(dtype, T, Compute)                                                                       \
  extern "C" void rotate_##dtype(const View* x, const View* cos, const View* sin, const View* out,      \
                                 int adjacent, int one_row) {                                           \
    rotate<T, Compute>(*x, *cos, *sin, *out, adjacent, one_row);                                        \
  }

EXPORT(float16, c10::Half, float)
EXPORT(bfloat16, c10::BFloat16, float)
EXPORT(float32, float, float)
EXPORT(float64, double, double)
