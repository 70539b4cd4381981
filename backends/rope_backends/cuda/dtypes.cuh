// The storage types, and the type in which each is computed.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "rope.h"

namespace rope {

template <typename T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  T at[N];
};

// Calls `launch` with a value of the storage type.
template <typename Launch>
cudaError_t for_dtype(Dtype dtype, Launch launch) {
  switch (dtype) {
    case Dtype::f16:
      return launch(__half());
    case Dtype::bf16:
      return launch(__nv_bfloat16());
    case Dtype::f32:
      return launch(float());
    default:
      return launch(double());
  }
}

}  // namespace rope
