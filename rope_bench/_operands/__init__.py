"""The tensors of an operation, and the guarded memory that holds them."""
