"""Writing k and v into a paged cache."""
