"""Our OpenCL kernels, and the device class on which anyone's OpenCL backend can be built."""

from rope_backends.opencl._device import OpenCLDevice

__all__ = ["OpenCLDevice"]
