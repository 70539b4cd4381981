"""Attention over the caches of an append. Its output takes the place of q, which is then hidden."""
