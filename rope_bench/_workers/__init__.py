"""The processes in which kernels run."""
