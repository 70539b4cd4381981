// What onnxruntime's complex_mul_impl.cu needs of the rest of onnxruntime: a few types, and the host code
// that works out a broadcast. complex_mul.py calls the functions at the end.

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

struct View {
  void* data;
  int64_t sizes[5], strides[5];
};

#define CUDA_LONG int32_t

namespace onnxruntime::cuda {

template <typename T>
struct TArray {
  __host__ __device__ static constexpr int32_t Capacity() { return 8; }
  __host__ __device__ int32_t Size() const { return size; }
  __host__ __device__ const T& operator[](int32_t index) const { return items[index]; }
  void append(T item) { items[size++] = item; }

  int32_t size = 0;
  T items[8] = {};
};

struct fast_divmod {
  __host__ __device__ void divmod(int n, int& quotient, int& remainder) const {
    quotient = n / divisor;
    remainder = n % divisor;
  }

  int divisor = 1;
};

struct GridDim {
  enum : CUDA_LONG { maxThreadsPerBlock = 256, maxElementsPerThread = 4 };
};

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace onnxruntime::cuda

using namespace onnxruntime::cuda;

#include "original"

namespace {

using onnxruntime::contrib::cuda::ComplexMul_Impl;

template <typename Result, typename First, typename... Rest>
constexpr bool starts_with_a_stream(Result (*)(First, Rest...)) {
  return std::is_same_v<First, cudaStream_t>;
}

constexpr bool kTakesStream = starts_with_a_stream(&ComplexMul_Impl<float>);
constexpr int kRank = 5;

// As onnxruntime prepares any elementwise product whose first operand has the result's shape. Strides count
// real numbers, and an operand of the result's shape has none.
struct Broadcast {
  Broadcast(const View& a, const View& b) {
    for (int axis = 0; axis < kRank; axis++) {
      a_size *= a.sizes[axis];
      b_size *= b.sizes[axis];
    }
    // Equal shapes and a single complex number get no strides at all, and a negative code for a rank.
    if (std::equal(a.sizes, a.sizes + kRank, b.sizes) || b_size == 2 || a_size == 0) return;
    rank = kRank;
    int64_t a_stride = a_size, b_stride = b_size;
    for (int axis = 0; axis < kRank; axis++) {
      a_stride /= a.sizes[axis];
      b_stride /= b.sizes[axis];
      result_strides.append({static_cast<int>(a_stride)});
      b_strides.append(b.sizes[axis] == 1 ? 0 : b_stride);
    }
  }

  int32_t rank = -1;
  int64_t a_size = 1, b_size = 1;
  TArray<int64_t> a_strides, b_strides;
  TArray<fast_divmod> result_strides;
};

template <typename T>
void multiply(const View& a, const View& b, const View& out, bool conjugate, cudaStream_t stream) {
  const Broadcast how(a, b);
  auto call = [&](auto... first) {
    ComplexMul_Impl<T>(first..., how.rank, &how.a_strides, static_cast<const T*>(a.data), &how.b_strides,
                       static_cast<const T*>(b.data), &how.result_strides, fast_divmod{}, fast_divmod{},
                       static_cast<T*>(out.data), how.a_size, how.a_size, how.b_size, conjugate);
  };
  if constexpr (starts_with_a_stream(&ComplexMul_Impl<T>)) {
    call(stream);
  } else {
    call();
  }
}

}  // namespace

extern "C" int takes_stream() { return kTakesStream; }

// Each returns CUDA's words for an error, or null.
#define EXPORT(dtype, T)                                                                                \
  extern "C" const char* multiply_##dtype(const View* a, const View* b, const View* out, int conjugate, \
                                          cudaStream_t stream) {                                        \
    multiply<T>(*a, *b, *out, conjugate, stream);                                                       \
    const cudaError_t error = cudaGetLastError();                                                       \
    return error ? cudaGetErrorString(error) : nullptr;                                                 \
  }

EXPORT(float16, half)
EXPORT(float32, float)
