// Loads that are under way for a thread's next step. They land in shared memory, which has more room than the
// registers. No other thread reads them, so they need no barrier.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "stages.cuh"

namespace rope {

constexpr unsigned kQueuedSteps = 2;  // this one and the next; a third gains nothing

template <typename Element>
__device__ Element* shared_memory() {
  extern __shared__ uint4 words[];
  return reinterpret_cast<Element*>(words);
}

// Each step is one Entry, in words of 16 bytes. A warp's words lie side by side, in different banks.
template <typename Entry>
struct Queue {
  static constexpr unsigned kWords = sizeof(Entry) / sizeof(uint4),
                            kThreadBytes = kQueuedSteps * sizeof(Entry);
  static_assert(sizeof(Entry) % sizeof(uint4) == 0);
  unsigned front = 0, back = 0;

  __device__ uint4* word(unsigned step, unsigned i) const {
    const unsigned warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    return shared_memory<uint4>() + ((warp * kQueuedSteps + step) * kWords + i) * kWarp + lane;
  }

  // Asks for kBytes of the next entry, from its byte `offset` on.
  template <unsigned kBytes>
  __device__ void fill(unsigned offset, const void* source) const {
    constexpr unsigned at_once = kBytes < sizeof(uint4) ? kBytes : sizeof(uint4);
#pragma unroll
    for (unsigned done = 0; done < kBytes; done += at_once, offset += at_once) {
      char* target = reinterpret_cast<char*>(word(back, offset / sizeof(uint4))) + offset % sizeof(uint4);
      __pipeline_memcpy_async(target, static_cast<const char*>(source) + done, at_once);
    }
  }

  __device__ void push() {
    __pipeline_commit();
    back = back + 1 < kQueuedSteps ? back + 1 : 0;
  }

  // The queue must be full. What was not filled comes out as any bits.
  __device__ Entry pop() {
    __pipeline_wait_prior(kQueuedSteps - 1);
    Vector<uint4, kWords> words;
#pragma unroll
    for (unsigned i = 0; i < kWords; ++i) words.at[i] = *word(front, i);
    front = front + 1 < kQueuedSteps ? front + 1 : 0;
    return bit_cast<Entry>(words);
  }
};

}  // namespace rope
