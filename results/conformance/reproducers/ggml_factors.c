// ggml's CPU backend reads past its frequency factors. Needs ggml's headers and shared libraries:
//   cc ggml_factors.c -lggml-cpu -lggml-base -DHEAD=128 && ./a.out
// It prints nothing. It dies of a segfault with -DHEAD=128, and exits with 0 with -DHEAD=96.
#include <sys/mman.h>
#include "ggml-cpu.h"

int main(void) {
    char *pages = mmap(0, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages + 4096, 4096, PROT_NONE);
    struct ggml_context *c = ggml_init((struct ggml_init_params){1 << 20});
    struct ggml_tensor *x = ggml_set_f32(ggml_new_tensor_1d(c, GGML_TYPE_F32, HEAD), 1);
    struct ggml_tensor *factors = ggml_new_tensor_1d(c, GGML_TYPE_F32, 48);
    factors->data = pages + 4096 - ggml_nbytes(factors);  // it ends where the readable page does
    ggml_set_f32(factors, 1);
    struct ggml_cgraph *graph = ggml_new_graph(c);
    struct ggml_tensor *position = ggml_new_i32(c, 5);
    ggml_build_forward_expand(graph, ggml_rope_ext(c, x, position, factors, 96, 2, 0, 1e4, 1, 0, 1, 0, 0));
    return ggml_graph_compute_with_ctx(c, graph, 1);
}
