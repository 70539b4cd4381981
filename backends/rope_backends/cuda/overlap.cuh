// Programmatic dependent launch: from Hopper on, a kernel may start while the one before it still runs.
#pragma once

#include "rope.h"

namespace rope {

// Before this, memory may still change. The next kernel is released only after the wait, so that it may
// count on all but this one being finished.
__device__ inline void wait_then_release(bool releases = true) {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  if (releases) cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Only these need release the next kernel, as the others do so by ending. A block that does both takes the
// GPU longer to replace, which shows where blocks are small.
__device__ inline bool among_last_blocks() {
  constexpr unsigned kBlocksAtOnce = 2048;
  return (gridDim.y - blockIdx.y) * gridDim.x - blockIdx.x <= kBlocksAtOnce;
}

// Safe before the wait, as every write passes through the L2 cache. Each thread's is a request of its own.
__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <typename... Parameters, typename... Arguments>
cudaError_t launch_early(void (*kernel)(Parameters...), dim3 grid, dim3 block, cudaStream_t stream,
                         const Rotation& p, const Arguments&... arguments) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, block, 0, stream, &early, p.overlaps_launch};
  return cudaLaunchKernelEx(&config, kernel, p, arguments...);
}

}  // namespace rope
