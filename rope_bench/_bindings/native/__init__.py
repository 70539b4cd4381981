"""Kernels in compiled languages, as functions over DLPack. docs/c-kernels.md describes the convention."""
