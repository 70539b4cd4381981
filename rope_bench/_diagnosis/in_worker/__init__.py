"""The steps that need the kernel's tensors, or many quick calls."""
