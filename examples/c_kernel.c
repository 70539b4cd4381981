// A kernel in plain C: rope-bench verify -b examples/c_kernel.c:my_rope
#include <dlpack/dlpack.h>

// The parameters in order, then any options.
const char my_rope_signature[] = "x, out, cos, sin; dtypes = ['float32']";

// Strides count elements.
static float* head_of(const DLTensor* t, int64_t b, int64_t s, int64_t h) {
  return (float*)t->data + b * t->strides[0] + s * t->strides[1] + h * t->strides[2];
}

static float entry(const DLTensor* table, int64_t row, int64_t pair) {
  return ((const float*)table->data)[row * table->strides[0] + pair * table->strides[1]];
}

// x and out: [batch, seq, heads, head_dim], perhaps the same memory. cos and sin: [rows, pairs].
int my_rope(const DLTensor* x, const DLTensor* out, const DLTensor* cos, const DLTensor* sin) {
  const int64_t pairs = cos->shape[1], from_step = x->strides[3], to_step = out->strides[3];
  for (int64_t b = 0; b < x->shape[0]; b++) {
    for (int64_t s = 0; s < x->shape[1]; s++) {
      for (int64_t h = 0; h < x->shape[2]; h++) {
        const float* from = head_of(x, b, s, h);
        float* to = head_of(out, b, s, h);
        for (int64_t i = 0; i < pairs; i++) {
          const float u = from[i * from_step], v = from[(i + pairs) * from_step];
          const float cosine = entry(cos, s, i), sine = entry(sin, s, i);
          to[i * to_step] = u * cosine - v * sine;
          to[(i + pairs) * to_step] = u * sine + v * cosine;
        }
        for (int64_t i = 2 * pairs; i < x->shape[3]; i++) to[i * to_step] = from[i * from_step];
      }
    }
  }
  return 0;
}
