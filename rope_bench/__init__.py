"""Conformance harness and benchmark for rotary position embedding kernels."""
