// What hides latency: hints to the cache, and programmatic dependent launch. With that, from Hopper on, a
// kernel may start before the last one has ended.
#pragma once

#include "rope.h"

namespace rope {

// Until this returns, the kernel before may still write, so nothing is read earlier. No kernel here signals
// that the next may start early: between a matrix product and attention, that signal only costs time.
__device__ inline void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Into the L2 cache. Each thread's is a request of its own.
__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Tells the L2 cache to give up this line last. That lapses by itself once nothing repeats it.
__device__ inline void keep_in_cache(const void* address) {
#if __CUDA_ARCH__ >= 800
  asm volatile("prefetch.global.L2::evict_last [%0];" ::"l"(address));
#endif
}

struct Shape {
  dim3 grid, block;
  size_t shared_bytes = 0;
};

template <typename... Parameters, typename... Arguments>
cudaError_t launch_early(void (*kernel)(Parameters...), Shape shape, cudaStream_t stream, bool overlaps,
                         const Arguments&... arguments) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{shape.grid, shape.block, shape.shared_bytes, stream, &early, overlaps};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace rope
