"""Our own RoPE kernels, adapters for other projects' kernels, and planted faults."""
