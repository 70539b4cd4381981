"""A case's data, and the guarded tensors that a kernel receives."""
