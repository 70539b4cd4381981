"""Whole runs, as the parent process directs them."""
