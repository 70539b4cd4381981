"""The relaxed maths with which ggml builds its OpenCL kernels rounds the frequencies.

Needs pyopencl and Intel's CPU runtime. If pip installed that, set OCL_ICD_FILENAMES to its libintelocl.so.
Prints the relative error of pow: 5.4e-08 without the option, and with it
3.5e-06 on AVX-512 or 1.2e-04 on AVX2.
"""

import numpy as np
import pyopencl as cl
from pyopencl import array

context = cl.Context(next(p for p in cl.get_platforms() if "Intel" in p.name).get_devices())
queue = cl.CommandQueue(context)
source = "kernel void f(global float *y, float b) { int j = get_global_id(0); y[j] = pow(b, -j / 64.0f); }"
for options in ("", "-cl-fast-relaxed-math"):
    y = array.zeros(queue, 64, "f")
    cl.Program(context, source).build(options).f(queue, (64,), None, y.data, np.float32(1e4))
    print(abs(y.get() * 1e4 ** (np.arange(64) / 64) - 1).max())
