"""`patch`: watch a model's own code, and send its norms and rotations to our kernels."""
